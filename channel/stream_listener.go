package channel

import (
	"context"
	"net"
	"sync/atomic"
)

// ListenStream listens for DialContext at a TCP address. Its connections are of type *Stream, but
// for the plain ones that Config.PlainTCP lets in.
//
// A listener takes clients from its socket before Accept asks for them. So that none is lost when the socket is
// shared with the next server, its Close has those in their handshake dial again, and lets Accept return
// the others. It waits 250 ms for a client that stalls, and as long for Accept to be called. It also has the
// method [Listener.Shutdown], which lets every handshake finish.
func (ep *Endpoint) ListenStream(address string) (net.Listener, error) {
	return newStreamListener(ep.listen(address, true))
}

// ListenStreamOn is ListenStream on the caller's own listener, as for ListenOn.
func (ep *Endpoint) ListenStreamOn(socket net.Listener) (net.Listener, error) {
	return newStreamListener(ep.listenOn(socket, true))
}

type streamListener struct {
	ln     *Listener
	closed atomic.Bool
}

func newStreamListener(ln *Listener, err error) (net.Listener, error) {
	if err != nil {
		return nil, err
	}
	return &streamListener{ln: ln}, nil
}

func (l *streamListener) Accept() (net.Conn, error) {
	a, err := l.ln.next(context.Background())
	if a.conn == nil {
		return a.plain, err
	}
	return a.conn.asStream(), nil
}

func (l *streamListener) Addr() net.Addr { return l.ln.Addr() }

func (l *streamListener) Shutdown(ctx context.Context) error { return l.ln.Shutdown(ctx) }

func (l *streamListener) Close() error {
	again := l.closed.Swap(true)
	l.ln.settleBriefly(context.Background())
	if err := l.ln.Close(); !again {
		return err
	}
	return l.ln.opError("close", net.ErrClosed)
}
