package channel

import (
	"context"
	"crypto/tls"
	"net"
)

// Plain lets another protocol share the listener's port. From now on, a client whose first bytes are
// not Verbena's is no longer refused, but waits for the Accept of the returned listener. So the
// protocol must be one whose client speaks first, such as HTTP or TLS. Closing either listener closes
// both.
//
// Such a client has passed no handshake. If the endpoint has a Config.TLS, which is the second result,
// the caller must apply it or anyone can connect.
func (ln *Listener) Plain() (net.Listener, *tls.Config) {
	ln.server.AcceptsPlain.Store(true)
	return plainListener{ln}, ln.server.Config.TLS
}

type plainListener struct{ *Listener }

func (l plainListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.plain:
		return conn, nil
	case <-l.open.Done():
		return nil, l.opError("accept", context.Cause(l.open))
	}
}
