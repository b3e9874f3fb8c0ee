package transport

import (
	"fmt"
	"syscall"
)

// ErrPeerLost is the cause of a link whose peer's socket or process has gone.
var ErrPeerLost = fmt.Errorf("the peer vanished without closing the connection: %w", syscall.ECONNRESET)
