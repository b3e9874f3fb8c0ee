package channel

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/handshake"
)

// backlog is how many established connections may wait for Accept.
const backlog = 4096

// A Listener accepts connections. Handshakes run in the background, so a peer that fails or stalls
// in one neither ends nor delays Accept. More than Config.MaxHandshakes that stall at once delay others
// by half a second, and a flood of over a thousand by up to five.
type Listener struct {
	ep                 *Endpoint
	socket             net.Listener
	server             handshake.Server
	ready              chan accepted
	plain              *plainClients
	open               context.Context // its cause is why Accept fails
	stop               context.CancelCauseFunc
	workers            sync.WaitGroup
	arrivals           *arrivals
	closeSocket, close func() error
}

// An accepted waits for Accept. Exactly one of conn and plain is set.
type accepted struct {
	conn  member
	plain net.Conn
}

func (a accepted) discard() {
	if a.conn != nil {
		a.conn.cutOff(net.ErrClosed)
		_ = a.conn.beginClose()() // nobody is left to tell
	} else {
		_ = a.plain.Close()
	}
}

// Listen listens for Dial at a TCP address, such as ":7471" or "127.0.0.1:0". One listener serves
// clients on every transport.
func (ep *Endpoint) Listen(address string) (*Listener, error) { return ep.listen(address, false) }

// ListenOn is Listen on the caller's own listener, which it takes, even if it fails. A connection
// that is not a bare *net.TCPConn or *net.UnixConn costs two goroutines.
func (ep *Endpoint) ListenOn(socket net.Listener) (*Listener, error) {
	return ep.listenOn(socket, false)
}

func (ep *Endpoint) listen(address string, stream bool) (*Listener, error) {
	socket, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	return ep.listenOn(socket, stream)
}

func (ep *Endpoint) listenOn(socket net.Listener, stream bool) (*Listener, error) {
	ln := &Listener{ep: ep, socket: socket, ready: make(chan accepted, backlog), plain: newPlainClients()}
	ln.open, ln.stop = context.WithCancelCause(context.Background())
	ln.server = handshake.Server{
		Config:       ep.handshakeConfig(ep.settings.Transport, stream),
		Sockets:      handshake.NewSocketLimiter(ep.settings.MaxHandshakes),
		Running:      ep.accepts,
		AcceptsPlain: func() bool { return ln.plain.wanted(ln.open) },
	}
	ln.arrivals = newArrivals(ln.open)
	ln.server.Config.TLS = cmp.Or(ep.settings.ServerTLS, ep.settings.TLS)
	ln.closeSocket, ln.close = sync.OnceValue(socket.Close), sync.OnceValue(ln.shut)
	ep.mu.Lock()
	defer ep.mu.Unlock()
	if ep.open.Err() != nil {
		return nil, errors.Join(ln.opError("listen", net.ErrClosed), socket.Close())
	}
	ep.listeners[ln] = struct{}{}
	ln.workers.Go(labelled("listener", ln.acceptSockets))
	return ln, nil
}

// Addr is the address of the listening socket.
func (ln *Listener) Addr() net.Addr { return ln.socket.Addr() }

func (ln *Listener) opError(op string, err error) error {
	opErr := &net.OpError{Op: op, Addr: ln.Addr(), Err: err}
	if opErr.Addr != nil { // a caller's own listener may have none
		opErr.Net = opErr.Addr.Network()
	}
	return opErr
}

// Accept returns the next connection whose handshake has succeeded.
func (ln *Listener) Accept(ctx context.Context) (*Conn, error) {
	a, err := ln.next(ctx)
	c, _ := a.conn.(*Conn)
	return c, err
}

func (ln *Listener) next(ctx context.Context) (accepted, error) {
	ln.plain.decide()
	ln.arrivals.accepting.Add(1)
	defer ln.arrivals.accepting.Add(-1)
	if ctx.Err() == nil && ln.open.Err() == nil {
		select {
		case a := <-ln.ready:
			ln.arrivals.done()
			return a, nil
		case <-ctx.Done():
		case <-ln.open.Done():
		}
	}
	if err := ctx.Err(); err != nil {
		return accepted{}, err
	}
	return accepted{}, ln.opError("accept", context.Cause(ln.open))
}

// Close wakes Accept, and cuts off the clients that were not accepted. Those whose handshake was not
// over dial again. Connections that were accepted stay open. It is safe to call twice.
func (ln *Listener) Close() error { return ln.close() }

func (ln *Listener) shut() error {
	ln.stop(net.ErrClosed)
	err := ln.closeSocket()
	if errors.Is(err, net.ErrClosed) {
		err = nil // by its first owner
	}
	ln.workers.Wait()
	for len(ln.ready) > 0 {
		select {
		case a := <-ln.ready:
			ln.workers.Go(a.discard)
		default: // an Accept had it
		}
	}
	ln.workers.Wait()
	ln.ep.mu.Lock()
	defer ln.ep.mu.Unlock()
	delete(ln.ep.listeners, ln)
	return err
}

func (ln *Listener) acceptSockets() {
	defer ln.arrivals.done()
	const firstPause, longestPause = 5 * time.Millisecond, time.Second
	for pause := firstPause; ln.open.Err() == nil; {
		raw, err := ln.socket.Accept()
		if err == nil {
			pause = firstPause
			ln.admit(raw)
			continue
		}
		if ln.arrivals.settling.Load() {
			return
		}
		if !isTemporary(err) {
			ln.stop(err)
			return
		}
		ln.ep.settings.Logger.Warn("verbena: accept failed and will be retried", "local", ln.Addr(), "error", err)
		select {
		case <-time.After(pause):
		case <-ln.open.Done():
		}
		pause = min(2*pause, longestPause)
	}
}

var passingErrnos = []syscall.Errno{
	syscall.EMFILE, syscall.ENFILE, syscall.ENOBUFS, syscall.ENOMEM, syscall.ECONNABORTED, syscall.ECONNRESET,
}

// isTemporary covers every error that net/http and gRPC would call Accept again after.
func isTemporary(err error) bool {
	var passing interface{ Temporary() bool }
	errno, _ := errors.AsType[syscall.Errno](err)
	return errors.As(err, &passing) && passing.Temporary() || slices.Contains(passingErrnos, errno)
}

// admit waits until the listener has room for another socket, and starts its handshake.
func (ln *Listener) admit(socket net.Conn) {
	incoming, err := ln.server.Admit(ln.arrivals.handshakes, socket)
	if err != nil {
		return // the listener has closed
	}
	ln.arrivals.add()
	ln.workers.Go(func() {
		defer incoming.Close() // only once Accept has room, which pushes back on clients
		a, err := ln.runHandshake(incoming, socket)
		if err != nil {
			if ln.arrivals.handshakes.Err() == nil && !errors.Is(err, handshake.ErrSaidNothing) && !errors.Is(err, handshake.ErrTurnedAway) {
				ln.ep.handshakeFailed(socket.RemoteAddr(), err)
			}
			ln.arrivals.done()
			return
		}
		ready, plain := ln.ready, ln.plain.ready
		if a.plain != nil && !ln.server.Config.Stream {
			ready = nil
		} else {
			plain = nil
		}
		select {
		case ready <- a:
		case plain <- a.plain:
			ln.arrivals.done()
		case <-ln.open.Done():
			a.discard()
		}
	})
}

func (ln *Listener) runHandshake(incoming *handshake.Incoming, socket net.Conn) (a accepted, err error) {
	ep, reserved := ln.ep, false
	defer func() {
		if reserved && err != nil {
			ep.registry.unreserve()
		}
	}()
	result, err := incoming.Run(ep.newBackend(socket, ep.settings.selectors, ln.server.Config.Stream), func() error {
		err := ep.registry.reserve()
		reserved = err == nil
		return err
	})
	if err != nil {
		return accepted{}, err
	}
	if result.Plain {
		return accepted{plain: result.Socket}, nil
	}
	a.conn, err = ep.establish(result)
	return a, err
}
