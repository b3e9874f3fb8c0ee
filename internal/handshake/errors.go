package handshake

import (
	"errors"
	"fmt"
	"strings"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// ErrPlainServer means that the server did not answer the greeting, and that Config.PlainTCP lets
// the caller dial it again as an ordinary TCP server.
var ErrPlainServer = errors.New("the server is a plain one")

var (
	// ErrNoTransport is matched by the error of a negotiation that has run out of attempts.
	ErrNoTransport = errors.New("no transport works")
	// ErrTooManyConns is matched by the error of a reserve, and of the client that it has refused.
	ErrTooManyConns = errors.New("too many connections")
	// ErrHungUp means that the peer closed or reset the socket in the middle of the handshake.
	ErrHungUp = errors.New("the peer hung up in the handshake")
	// ErrTurnedAway means that the server hung up on a client that dials again, because of Server.TurnAway.
	ErrTurnedAway = errors.New("the server is stopping")
	// ErrSaidNothing means that a client hung up before its first byte, as a health check does.
	ErrSaidNothing = errors.New("the client hung up without a word")
)

// These say why the peer cannot share memory with this process.
var (
	ErrOtherHost    = errors.New("the peer is on another host")
	ErrOtherNetwork = errors.New("the peer is in another network namespace")
	ErrOtherUser    = errors.New("the peer runs as another user")
)

var (
	errEvicted        = errors.New("the peer stalled in the handshake while others were waiting")
	errNoCommonFabric = errors.New("the two hosts have no kind of RDMA port in common")
	errUnusablePair   = errors.New("the client chose a pair of RDMA addresses that the server cannot use")
	errNotOffered     = errors.New("the peer does not offer it")
	errNotProposed    = errors.New("the client did not try it")
	errNoHello        = wire.Violation("its handshake lacks a hello")
)

func peerSays(reason string) error { return errors.New("at the peer: " + reason) }

// A noTransportError says why each transport that was allowed did not work, and matches each reason.
type noTransportError []Rejection

func (e noTransportError) Error() string {
	var text strings.Builder
	text.WriteString(ErrNoTransport.Error())
	for _, r := range e {
		fmt.Fprintf(&text, "; not %s: %v", r.Transport, r.Err)
	}
	return text.String()
}

func (e noTransportError) Is(target error) bool { return target == ErrNoTransport }

func (e noTransportError) Unwrap() []error {
	causes := make([]error, len(e))
	for i, r := range e {
		causes[i] = r.Err
	}
	return causes
}
