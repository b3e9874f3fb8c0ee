package qp

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// An Option modifies one request. It is a small value that costs no allocation. One that does not
// apply to the operation is refused.
type Option struct {
	kind   optionKind
	value  uint32
	buffer buffer.Buffer
	handle *AddressHandle
}

type optionKind uint8

const (
	optFence optionKind = 1 << iota
	optUnsignaled
	optSolicited
	optImm
	optInvalidate
	optTo
	optAnd

	anyRequest = optFence | optUnsignaled
	anyWrite   = anyRequest | optSolicited | optImm
	anySend    = anyWrite | optInvalidate | optTo
)

var optionNames = map[optionKind]string{
	optFence: "Fence", optUnsignaled: "Unsignaled", optSolicited: "Solicited", optImm: "Imm",
	optInvalidate: "Invalidate", optTo: "To", optAnd: "And",
}

// And adds a buffer to a send, a write or a read, after those before it. A request can have up to
// SendSGE buffers.
func And(local buffer.Buffer) Option { return Option{kind: optAnd, buffer: local} }

// Imm adds an immediate to a send or a write, in host order. A write then uses up a receive.
func Imm(value uint32) Option { return Option{kind: optImm, value: value} }

// To names the destination of a datagram.
func To(destination *AddressHandle) Option { return Option{kind: optTo, handle: destination} }

// Invalidate has an RC send unbind the peer's window on arrival.
func Invalidate(window buffer.Remote) Option { return Option{kind: optInvalidate, value: window.Key()} }

// Fence holds an RC request back until the reads and atomics before it have completed.
func Fence() Option { return Option{kind: optFence} }

// Solicited marks a message for a peer that is armed for solicited completions only.
func Solicited() Option { return Option{kind: optSolicited} }

// Unsignaled asks for no future: the post returns the zero Future. A failure still stops the queue
// pair.
//
// The device then reports nothing unless the request fails, and a later one frees its slot and
// buffers. So that there always is one, the last request of every post is signalled all the same:
// the saving is within a [Batch].
func Unsignaled() Option { return Option{kind: optUnsignaled} }

func kindsOf(options []Option) (kinds optionKind) {
	for i := range options {
		kinds |= options[i].kind
	}
	return kinds
}

// checkOptions refuses those that neither the operation nor the queue pair takes.
func (p *pair) checkOptions(op driver.Op, kinds, allowed optionKind) error {
	if p.config.Type != RC {
		allowed &^= optFence | optInvalidate
	}
	if p.config.Type != UD {
		allowed &^= optTo
	}
	if !p.device.Has(driver.CapWindows) {
		allowed &^= optInvalidate
	}
	switch surplus := kinds &^ allowed; {
	case surplus != 0:
		return fmt.Errorf("the option %s does not apply to this %v on %v: %w",
			optionNames[surplus&-surplus], op, p.config.Type, errors.ErrUnsupported)
	case kinds&optImm != 0 && kinds&optInvalidate != 0:
		return errors.New("the options Imm and Invalidate exclude each other")
	case p.config.Type == UD && kinds&optTo == 0:
		return errors.New("a datagram needs a destination: pass the option To")
	}
	return nil
}
