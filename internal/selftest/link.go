package selftest

import (
	"context"
	"net"
	"net/netip"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/noise"
)

// maxConns is how many connections a check makes at most, and a server's endpoint accepts.
const maxConns = 32

// A link is one side of a channel check.
type link struct {
	*side
	ep       *channel.Endpoint
	listener *channel.Listener // the server's
	address  string            // of that listener, at the client
}

func onChannel(run func(*link)) func(*side) {
	return func(s *side) {
		s.note("opening an endpoint")
		config := s.settings(s.order).Config()
		config.MaxConns, config.MaxMessageSize = maxConns, largestMessage
		ep, err := channel.Open(config)
		s.must(err)
		s.cleanup(func() {
			s.note("closing the endpoint")
			if s.failed.Load() {
				_ = ep.Shutdown(s.ctx) // which has ended, so this cuts the connections off
				return
			}
			s.must(ep.Close())
		})
		run(&link{side: s, ep: ep})
		s.wait()
		s.meet()
	}
}

// announce tells the client on which port the server listens.
func (s *side) announce(listening net.Addr) {
	addr, err := netip.ParseAddrPort(listening.String())
	s.must(err)
	s.tell(addr.Port())
}

// announced is the client's side of announce.
func (s *side) announced() netip.AddrPort {
	server, err := netip.ParseAddrPort(s.peer.Load().RemoteAddr().String())
	s.must(err)
	return netip.AddrPortFrom(server.Addr(), hear[uint16](s.trial))
}

func (l *link) listen() {
	if !l.serving {
		l.address = l.announced().String()
		return
	}
	var err error
	l.listener, err = l.ep.Listen(l.next.String())
	l.must(err)
	l.announce(l.listener.Addr())
}

// connect returns a new connection, which the endpoint closes.
func (l *link) connect() (conn *channel.Conn) {
	l.note("connecting")
	if l.listener == nil && l.address == "" {
		l.listen()
	}
	var err error
	if l.serving {
		conn, err = l.listener.Accept(l.ctx)
	} else {
		conn, err = l.ep.Dial(l.ctx, l.address)
	}
	l.must(err)
	return conn
}

// An allocator is a connection or an rpc client.
type allocator interface {
	Alloc(ctx context.Context, n int) (buffer.Buffer, error)
}

// payload returns this end's payload of that number, which the caller sends or releases.
func (l *link) payload(from allocator, number, size int) buffer.Buffer {
	b, err := from.Alloc(l.ctx, size)
	l.must(err)
	seed, _ := l.seeds(number)
	noise.Fill(b.Bytes(), seed)
	return b
}

// theirPayload gives the bytes of the other end's payload of that number.
func (l *link) theirPayload(number, size int) []byte {
	_, seed := l.seeds(number)
	return noise.Bytes(seed, size)
}

// take verifies and releases a message that must be the other end's payload of that number.
func (l *link) take(m buffer.Buffer, number, size int) {
	defer m.Release()
	if _, seed := l.seeds(number); m.Len() != size || !noise.Matches(m.Bytes(), seed) {
		l.same(m.Bytes(), l.theirPayload(number, size))
	}
}

func (l *link) send(conn *channel.Conn, number, size int) {
	l.must(conn.Send(l.ctx, l.payload(conn, number, size)))
}

func (l *link) recv(conn *channel.Conn, number, size int) {
	m, err := conn.Recv(l.ctx)
	l.must(err)
	l.take(m, number, size)
}
