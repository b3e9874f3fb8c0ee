package transport

import (
	"errors"
	"fmt"
	"syscall"
)

// ErrPeerLost is the cause of a link whose peer's socket or process has gone.
var ErrPeerLost = fmt.Errorf("the peer vanished without closing the connection: %w", syscall.ECONNRESET)

// ErrOutcomeUnknown is the error of an atomic operation that was in flight on a rail when that failed.
var ErrOutcomeUnknown = errors.New("the operation's rail failed, so it may or may not have taken effect")

// ErrUnreachable is the error of an operation whose memory, at one end or the other, no rail could pin. The
// link goes on.
var ErrUnreachable = errors.New("no rail can reach the memory")
