package wire

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"unicode"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const (
	// MaxAttempts is how many attempts a client may propose in one handshake.
	MaxAttempts = 8
	// NonceSize is the size of an Attach's nonce.
	NonceSize = 16

	maxStep   = 1<<16 - 1
	maxReason = 2048
)

// A Step is one message of the handshake after the greetings. The client sends one and the server
// answers it, except that a Proposal has no answer. Unknown fields are ignored.
type Step struct {
	// Queued asks the client to go on waiting for the answer.
	Queued   bool      `json:"queued,omitempty"`
	Hello    *Hello    `json:"hello,omitempty"`
	Proposal *Proposal `json:"proposal,omitempty"`
	Attach   *Attach   `json:"attach,omitempty"`
	Join     *Join     `json:"join,omitempty"`
	// Failure says why the sender could not do its part of this step.
	Failure string `json:"failure,omitempty"`
	// Full, beside a Failure in place of a server's hello, says that it is at its limit of connections.
	Full bool `json:"full,omitempty"`
}

// A Proposal names the next attempt, from version 2 on. The server checks it against the hellos.
type Proposal struct {
	Transport Transport `json:"transport"`
	// Client and Server index the candidates of the two hellos. They matter only on RDMA.
	Client int `json:"client,omitempty"`
	Server int `json:"server,omitempty"`
	// Rails says that the connection may spread over, and move to, other pairs of ports. It needs FeatureRails.
	Rails bool `json:"rails,omitempty"`
	// MTU, unless it is 0, bounds that of the connection. It needs FeatureShortProbe.
	MTU int `json:"mtu,omitempty"`
	// Last says that the handshake fails if this attempt does, unless it is made again with a lower MTU.
	Last bool `json:"last,omitempty"`
}

// An Attach describes a queue pair that is ready to be connected.
type Attach struct {
	GID   driver.GID `json:"gid"`
	QP    uint32     `json:"qp"`
	PSN   uint32     `json:"psn"`
	Reads int        `json:"reads"`
	// Atomics says that the device has atomic operations.
	Atomics bool `json:"atomics,omitempty"`
	// Receives is how many short receives a queue pair with receives of its own starts with. It needs
	// FeatureFrameCredit, and is 0 with a shared receive queue.
	Receives int `json:"receives,omitempty"`
	// Conn goes in every frame sent to this side.
	Conn uint32 `json:"conn"`
	// Start is where the sender's frame numbers, and the credit that it spends, begin.
	Start uint32 `json:"start"`
	// Nonce begins the probe sent to this side.
	Nonce []byte `json:"nonce"`
}

// A Join asks for a connection on memory that the client shares with the server.
type Join struct {
	Segment uint64 `json:"segment"`
	// Conn goes in the connection's records, both ways.
	Conn uint32 `json:"conn"`
	// Proof shows that the client is the process which made the segment.
	Proof []byte `json:"proof"`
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

// ReadStep reads exactly one step, and checks it by the rules of the agreed version. If the step
// is malformed, the error matches ErrProtocol.
func ReadStep(r io.Reader, version Version) (Step, error) {
	var length [2]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return Step{}, err
	}
	body := make([]byte, binary.LittleEndian.Uint16(length[:]))
	if _, err := io.ReadFull(r, body); err != nil {
		return Step{}, err
	}
	step, err := parseStep(body, version)
	if err != nil {
		return Step{}, Violation("malformed handshake: " + Reason(err.Error()))
	}
	return step, nil
}

func parseStep(body []byte, version Version) (Step, error) {
	var received struct {
		Step
		Hello *receivedHello `json:"hello"` // hides the Step's
	}
	err := json.Unmarshal(body, &received)
	step := received.Step
	if err == nil && received.Hello != nil {
		step.Hello, err = received.Hello.parse(version)
	}
	if err == nil && step.Attach != nil {
		err = step.Attach.check()
	}
	step.Failure = Reason(step.Failure)
	return step, err
}

func (a *Attach) check() error {
	if a.QP >= 1<<24 || a.PSN >= 1<<24 || a.Reads < 0 || a.Receives < 0 || a.Receives > MaxReceives || len(a.Nonce) != NonceSize {
		return fmt.Errorf("queue pair %d, PSN %d, %d reads, %d receives, nonce of %d bytes", a.QP, a.PSN, a.Reads, a.Receives, len(a.Nonce))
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
