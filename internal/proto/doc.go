// Package proto is the channel's protocol as state machines: credit, the inbox, the rendezvous of
// large messages, grants, and closing. Frames and the user's calls go in. What comes out is frames
// and operations, appended to a transport.Link that the caller pushes, and requests for slow work.
//
// Nothing here locks, blocks or makes a system call. Package session does that, and each type says
// which of its two locks it expects.
package proto

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/wire"
)

var (
	// ErrTooLarge means that a message or its header is over a limit.
	ErrTooLarge = errors.New("message too large")
	// ErrRevoked means that the peer has revoked a grant.
	ErrRevoked = errors.New("the grant was revoked")
)

// A Signal wakes the goroutines that wait for a change of state.
type Signal interface{ Broadcast() }

func outOfTurn(f *wire.Frame) error {
	return wire.Violation(fmt.Sprintf("frame of kind %d for id %d, offset %d and length %d is out of turn or range",
		f.Kind, f.ID, f.Offset, f.Length))
}
