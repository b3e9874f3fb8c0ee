package channel

import (
	"cmp"
	"context"
)

// Shutdown is Close that loses no client. It closes the socket, lets the handshakes under way finish, and
// waits until Accept has returned their connections, so keep calling Accept until that fails. If ctx ends
// first, it does what Close does and returns the context's error.
func (ln *Listener) Shutdown(ctx context.Context) error {
	ln.stopArrivals()
	var late error
	select {
	case <-ln.arrivals.none:
	case <-ln.open.Done():
	case <-ctx.Done():
		late = ctx.Err()
	}
	return cmp.Or(ln.Close(), late)
}

func (ln *Listener) stopArrivals() {
	ln.arrivals.settling.Store(true)
	_ = ln.closeSocket() // Close reports it
}

// settleBriefly is for a caller that may serve nobody from now on, as net/http and gRPC do when they close a
// listener. So it sends the clients that can dial again to the socket's next owner.
func (ln *Listener) settleBriefly(ctx context.Context) {
	select {
	case <-ln.plain.decided:
	default:
		return // nobody has ever called Accept
	}
	ctx, cancel := context.WithTimeout(ctx, max(ln.ep.settings.Linger, settleTicks*settleTick))
	defer cancel()
	defer context.AfterFunc(ln.open, cancel)()
	ln.server.TurnAway()
	ln.stopArrivals()
	ln.arrivals.awaitBriefly(ctx)
}
