package channel

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Plain lets another protocol share the listener's port. Call it before Accept. A client whose first bytes are
// not Verbena's is then not refused, but waits for the Accept of the returned listener. So the
// protocol must be one whose client speaks first, such as HTTP or TLS. Closing either listener closes
// both.
//
// Such a client has passed no handshake. If the listener has a TLS configuration, which is the second result,
// the caller must apply it or anyone can connect.
func (ln *Listener) Plain() (net.Listener, *tls.Config) {
	ln.plain.asked.Store(true)
	ln.plain.decide()
	return plainListener{ln}, ln.server.Config.TLS
}

type plainListener struct{ *Listener }

func (l plainListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.plain.ready:
		return conn, nil
	case <-l.open.Done():
		return nil, l.opError("accept", context.Cause(l.open))
	}
}

// plainClients hands a listener's plain clients to whoever has asked for them.
type plainClients struct {
	ready   chan net.Conn
	asked   atomic.Bool
	decided chan struct{} // closed at the first call of Plain or Accept
	decide  func()
}

func newPlainClients() *plainClients {
	p := &plainClients{ready: make(chan net.Conn), decided: make(chan struct{})}
	p.decide = sync.OnceFunc(func() { close(p.decided) })
	return p
}

// wanted gives a listener that has just been made a moment to ask, since its handshakes start at once.
func (p *plainClients) wanted(open context.Context) bool {
	select {
	case <-p.decided:
	case <-open.Done():
	case <-time.After(time.Second):
	}
	return p.asked.Load()
}
