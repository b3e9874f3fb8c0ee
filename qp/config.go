package qp

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/ibv"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/hardware"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

// A Type is the transport service of a queue pair. It prints as its name.
type Type = ibv.QPType

// The types.
const (
	// RC is a reliable connection, which has every operation.
	RC = ibv.RC
	// UC is an unreliable connection, which sends and writes.
	UC = ibv.UC
	// UD sends unreliable datagrams of up to one MTU, to any number of peers.
	UD = ibv.UD
)

const (
	defaultDepth      = 128
	defaultSGE        = 4
	defaultInline     = 64
	maxStagedInline   = 512
	defaultQKey       = 0x11111111
	defaultAckTimeout = 250 * time.Millisecond
)

// Config describes a queue pair. The nil and the zero Config work. A size left at zero shrinks to
// what the device allows; one that is set is granted, or New fails and names it.
type Config struct {
	// Type is RC by default.
	Type Type
	// SendCQ and RecvCQ get the completions. If only one is set, it gets them all. By default the
	// queue pair has a queue of its own.
	SendCQ, RecvCQ *cq.Queue
	// SRQ takes the place of the receive queue and of RecvCQ, for RC and UD.
	SRQ *SRQ

	// SendDepth and RecvDepth are how many requests can be in flight: 128 by default.
	SendDepth, RecvDepth int
	// SendSGE and RecvSGE are how many buffers one request can have: 4 by default.
	SendSGE, RecvSGE int
	// Inline is the most bytes that a post copies into the request itself: 64 by default, and none
	// if negative. On a device whose inline sends do not work, they are copied to registered memory.
	Inline int
	// Classic posts through ibv_post_send, also on a device that has the ibv_wr_* interface.
	// Flushes and atomic writes are then emulated.
	Classic bool

	// Port and GID are the local address. By default they are the first active port and its GID
	// that is likeliest to be routable. With a GID, the default port is 1.
	Port uint8
	GID  *device.GIDEntry
	// MTU is a power of two from 256 to 4096. By default it is the port's. A connection uses the
	// lower of its ends'.
	MTU int
	// ServiceLevel (up to 15) and TrafficClass select the priority, which lossless RoCE needs.
	ServiceLevel, TrafficClass uint8
	// QKey is the key that a datagram must carry to be received: 0x11111111 by default.
	QKey uint32
	// AckTimeout is how long RC waits before it sends again, which it does 6 times: 250 ms by
	// default. It is rounded up to 4.096 µs times a power of two.
	AckTimeout time.Duration
	// NoRNRRetry fails an RC send that finds no receive. By default it is retried for ever.
	NoRNRRetry bool

	// Manual leaves the queue pair in the RESET state with no GID chosen, for you to Modify.
	Manual bool
}

// Limits are the sizes that a queue pair was given.
type Limits struct {
	SendDepth, RecvDepth int // RecvDepth is 0 with a shared receive queue
	SendSGE, RecvSGE     int
	Inline               int
	// Message is the most bytes in one request. For UD it is the MTU.
	Message int64
}

// check refuses a Config that no device could grant.
func (c *Config) check(d *verbs.Device) error {
	for _, queue := range []*cq.Queue{c.SendCQ, c.RecvCQ} {
		if queue != nil && (*verbs.CQ)(queue).Device() != d {
			return errors.New("a completion queue belongs to another device")
		}
	}
	switch {
	case c.Type != RC && c.Type != UC && c.Type != UD:
		return fmt.Errorf("the Type is %v, and not RC, UC or UD", c.Type)
	case c.SRQ != nil && c.SRQ.device != d:
		return errors.New("the shared receive queue belongs to another device")
	case c.SRQ != nil && c.Type == UC:
		return fmt.Errorf("UC cannot use a shared receive queue: %w", errors.ErrUnsupported)
	case c.SRQ != nil && (c.RecvCQ != nil || c.RecvDepth != 0 || c.RecvSGE != 0):
		return errors.New("RecvCQ, RecvDepth and RecvSGE cannot be set with SRQ, which has its own")
	case c.MTU != 0 && !validMTU(c.MTU):
		return fmt.Errorf("MTU is %d, and not a power of two from 256 to 4096", c.MTU)
	case c.ServiceLevel > 15:
		return fmt.Errorf("ServiceLevel is %d, above the limit of 15", c.ServiceLevel)
	case c.AckTimeout < 0:
		return fmt.Errorf("AckTimeout is %v, and cannot be negative", c.AckTimeout)
	}
	return nil
}

func validMTU(mtu int) bool { return mtu >= 256 && mtu <= 4096 && mtu&(mtu-1) == 0 }

// sizes gives every limit but Inline and Message.
func (c *Config) sizes(d *verbs.Device) (Limits, error) {
	attr := d.Attr()
	var limits Limits
	var errs [4]error
	depth := min(defaultDepth, max(1, attr.MaxCQEntries/2))
	limits.SendDepth, errs[0] = d.Limit("SendDepth", c.SendDepth, depth, attr.MaxQPDepth)
	limits.SendSGE, errs[1] = d.Limit("SendSGE", c.SendSGE, defaultSGE, attr.MaxSGE)
	if c.SRQ == nil {
		limits.RecvDepth, errs[2] = d.Limit("RecvDepth", c.RecvDepth, depth, attr.MaxQPDepth)
		limits.RecvSGE, errs[3] = d.Limit("RecvSGE", c.RecvSGE, defaultSGE, attr.MaxSGE)
	}
	return limits, errors.Join(errs[:]...)
}

// create makes the device's queue pair, and gives its Inline limit. The default size shrinks to what
// the device allows, and one that was asked for does not.
func (p *pair) create(config driver.QPConfig) (_ driver.QP, inline int, err error) {
	inline = max(cmp.Or(p.config.Inline, defaultInline), 0)
	if !p.stagesInline {
		config.Caps.Inline = inline
	}
	created, most, err := hardware.CreateQP(p.device.Domain().PD(), config)
	if err != nil {
		return nil, 0, err
	}
	granted := created.Caps().Inline
	if p.stagesInline {
		most, granted = maxStagedInline, maxStagedInline
	}
	if _, err := p.device.Limit("Inline", max(p.config.Inline, 0), 0, most); err != nil {
		return nil, 0, errors.Join(err, created.Close())
	}
	return created, min(inline, granted), nil
}
