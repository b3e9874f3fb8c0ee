package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
)

// A Listener receives requests to connect. Its methods are safe from many goroutines.
type Listener struct {
	manager *Manager
	id      ibverbs.CMID
	addr    netip.AddrPort
	ended   context.Context
	cancel  context.CancelCauseFunc
	close   func() error
	waiting chan *Conn

	mu sync.Mutex // held to use id or add to waiting, neither of which happens once ended
}

// Listen listens on address, which is "host:port". An empty host stands for every device and both
// IP versions, and port 0 for a free port. The ports are the connection manager's, and not TCP's.
// The context covers only the look-up of a name.
func (m *Manager) Listen(ctx context.Context, address string) (*Listener, error) {
	backlog := cmp.Or(m.config.Backlog, defaultBacklog)
	wildcards := []netip.Addr{netip.IPv6Unspecified(), netip.IPv4Unspecified()}
	var inUse error // if the first address is taken, listening on another would hide that
	l, err := tryEach(ctx, address, wildcards, func(local netip.AddrPort) (*Listener, error) {
		if inUse != nil {
			return nil, inUse
		}
		l, err := newOwner(m, func(id ibverbs.CMID) *Listener {
			l := &Listener{manager: m, id: id, waiting: make(chan *Conn, backlog)}
			l.ended, l.cancel = context.WithCancelCause(context.Background())
			l.close = sync.OnceValue(l.shutDown)
			return l
		})
		if err != nil {
			return nil, err
		}
		if err := l.listen(local); err != nil {
			if errors.Is(err, syscall.EADDRINUSE) {
				inUse = err
			}
			return nil, errors.Join(explain(err), l.Close())
		}
		return l, nil
	})
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", address, cmp.Or(inUse, err))
	}
	return l, nil
}

func (l *Listener) listen(local netip.AddrPort) (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := context.Cause(l.ended); err != nil {
		return err
	}
	// The kernel's own backlog only has to last until the reactor's next turn.
	l.addr, err = l.id.Listen(local, defaultBacklog)
	// The kernel gives the same answer for a clash with a wildcard as for a foreign address.
	switch {
	case !errors.Is(err, syscall.EADDRNOTAVAIL):
		return err
	case local.Addr().IsUnspecified():
		return syscall.EADDRINUSE
	}
	return fmt.Errorf("%w: no device here has it, or a listener on every address has the port", err)
}

// Addr is the address that the listener is bound to.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Next waits for a request, and returns it as a Conn to accept, reject or close. The client waits
// meanwhile, for about a minute.
func (l *Listener) Next(ctx context.Context) (*Conn, error) {
	if err := cmp.Or(context.Cause(l.ended), ctx.Err()); err != nil {
		return nil, err
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-l.ended.Done():
		return nil, context.Cause(l.ended)
	case c := <-l.waiting:
		var err error
		if c.device, err = l.manager.Device(c.route.Device); err != nil {
			return nil, errors.Join(fmt.Errorf("request from %v: %w", c.route.Remote, err), c.Close())
		}
		return c, nil
	}
}

func (l *Listener) handle(event ibverbs.CMEvent) {
	if event.Request == nil {
		if err := endOf(event); err != nil {
			l.end(err)
		}
		return
	}
	m := l.manager
	c := m.newConn(event.Request, requested)
	c.route, c.peer = event.Route, event.Params
	m.mu.Lock()
	m.owners[c.id] = c
	m.mu.Unlock()
	if !l.offer(c) {
		_ = c.Close() // the client learns of it, and nobody here has seen the request
	}
}

func (l *Listener) offer(c *Conn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended.Err() != nil {
		return false
	}
	select {
	case l.waiting <- c:
		return true
	default:
		return false
	}
}

func (l *Listener) end(cause error) { l.cancel(cause) }

// Close stops listening, and refuses the requests that Next has not returned. Those that it has
// returned are left alone. It is safe to call twice.
func (l *Listener) Close() error { return l.close() }

func (l *Listener) shutDown() (err error) {
	l.mu.Lock()
	l.end(errListenerClosed)
	l.mu.Unlock()
	for {
		select {
		case c := <-l.waiting:
			err = errors.Join(err, c.Close())
		default:
			return errors.Join(err, l.manager.release(l.id))
		}
	}
}
