package wire

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"unicode"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

const (
	// MaxCandidates is how many RDMA addresses a Hello may list.
	MaxCandidates = 16
	// NonceSize is the size of an Attach's nonce.
	NonceSize = 16

	maxStep   = 1<<16 - 1
	maxReason = 2048
)

// A Step is one message of the handshake after the greetings. The client sends one and the server
// answers it. Unknown fields are ignored, which is how the handshake grows.
type Step struct {
	// Queued asks the client to go on waiting for the answer.
	Queued bool    `json:"queued,omitempty"`
	Hello  *Hello  `json:"hello,omitempty"`
	Attach *Attach `json:"attach,omitempty"`
	// Failure says why the sender could not do its part of this step.
	Failure string `json:"failure,omitempty"`
}

// A Hello describes an endpoint.
type Hello struct {
	Window     int `json:"window"`
	MaxMessage int `json:"maxMessage"`
	// Host and Network are digests of the boot and of the network namespace.
	Host    string `json:"host"`
	Network string `json:"network"`
	User    int    `json:"user"`
	// Declines says, by name, why the sender does not offer a transport.
	Declines   map[string]string  `json:"declines,omitempty"`
	Candidates []fabric.Candidate `json:"candidates,omitempty"`
}

// An Attach describes a queue pair that is ready to be connected.
type Attach struct {
	GID   driver.GID `json:"gid"`
	QP    uint32     `json:"qp"`
	PSN   uint32     `json:"psn"`
	Reads int        `json:"reads"`
	// Atomics says that the device has atomic operations.
	Atomics bool `json:"atomics,omitempty"`
	// Conn goes in every frame sent to this side.
	Conn uint32 `json:"conn"`
	// Start is where the sender's frame numbers, and the credit that it spends, begin.
	Start uint32 `json:"start"`
	// Nonce begins the probe sent to this side.
	Nonce []byte `json:"nonce"`
}

// Marshal encodes the step behind its length.
func (s Step) Marshal() ([]byte, error) {
	body, err := json.Marshal(s)
	if err != nil {
		return nil, err
	}
	if len(body) > maxStep {
		return nil, fmt.Errorf("a handshake step of %d bytes is over the limit of %d", len(body), maxStep)
	}
	return append(binary.LittleEndian.AppendUint16(nil, uint16(len(body))), body...), nil
}

// ReadStep reads exactly one step, and checks it.
func ReadStep(r io.Reader) (Step, error) {
	var length [2]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return Step{}, err
	}
	body := make([]byte, binary.LittleEndian.Uint16(length[:]))
	if _, err := io.ReadFull(r, body); err != nil {
		return Step{}, err
	}
	var s Step
	err := json.Unmarshal(body, &s)
	if err == nil && s.Hello != nil {
		err = s.Hello.check()
	}
	if err == nil && s.Attach != nil {
		err = s.Attach.check()
	}
	if err != nil {
		return Step{}, Violation("malformed handshake: " + Reason(err.Error()))
	}
	s.Failure = Reason(s.Failure)
	return s, nil
}

func (h *Hello) check() error {
	switch {
	case h.Window < MinWindow || h.Window > MaxWindow:
		return fmt.Errorf("window of %d bytes", h.Window)
	case h.MaxMessage < 0:
		return fmt.Errorf("message limit of %d bytes", h.MaxMessage)
	case len(h.Candidates) > MaxCandidates:
		return fmt.Errorf("%d RDMA addresses", len(h.Candidates))
	}
	for transport, reason := range h.Declines {
		h.Declines[transport] = Reason(reason)
	}
	for _, candidate := range h.Candidates {
		if err := candidate.Validate(); err != nil {
			return err
		}
	}
	return nil
}

func (a *Attach) check() error {
	if a.QP >= 1<<24 || a.PSN >= 1<<24 || a.Reads < 0 || len(a.Nonce) != NonceSize {
		return fmt.Errorf("queue pair %d, PSN %d, %d reads, nonce of %d bytes", a.QP, a.PSN, a.Reads, len(a.Nonce))
	}
	return nil
}

// Reason makes text fit for a step, and for the log of whoever receives it.
func Reason(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text[:min(len(text), maxReason)])
}
