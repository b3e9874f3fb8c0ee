package bench

import (
	"context"
	"net"
)

// Borrow waits for a turn at the server, and returns a connection to its Server.Lend. The client
// must speak first on it. The turn lasts until Lend returns.
func Borrow(ctx context.Context, address string) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: patience}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	s := Session{control: newControl(conn)}
	if _, err := s.call(ctx, request{Step: stepBorrow}); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

func (s Server) lend(ctx context.Context, c control) {
	next, err := s.next(c.LocalAddr())
	if c.tell(reply{}, err) == nil && err == nil {
		s.Lend(ctx, c.Conn, next)
	}
}
