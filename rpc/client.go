package rpc

import (
	"context"
	"fmt"
	"net"
	"runtime/pprof"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

var errClientClosed = fmt.Errorf("rpc: the client is closed: %w", net.ErrClosed)

// A Dialer makes a client's connections. A *channel.Endpoint is one, and so is a channel.Dialer.
type Dialer interface {
	Dial(ctx context.Context, address string) (*channel.Conn, error)
}

// A Client calls one server. Its methods are safe from many goroutines.
//
// It connects when a method first needs it to, and again after the connection has ended. A method
// that finds no connection waits for the next attempt, and fails with ErrUnavailable if that does.
// The pause after a failed attempt doubles from 20 ms to 2 s.
type Client struct {
	connector connector
	meters    clientMeters
	failFast  atomic.Bool
}

type clientMeters struct {
	calls, streams           meter
	connects, connectsFailed atomic.Uint64
}

// NewClient returns a client of the server at a host:port address. It does not connect yet.
func NewClient(dialer Dialer, address string) *Client {
	c := &Client{}
	c.connector.init(dialer, address, &c.meters)
	return c
}

// SetFailFast says whether methods fail with ErrUnavailable at once while the last attempt to connect
// has failed. They then start the next attempt, and do not wait for it. The default is false.
func (c *Client) SetFailFast(failFast bool) { c.failFast.Store(failFast) }

// Call sends a request and waits for the reply, whose Body the caller releases or sends. It takes
// request.Body, whatever it returns. While the connection has as many calls or bytes in flight as
// the server allows, Call waits its turn.
//
// If ctx ends first, Call returns its error, the handler's context ends too, and the connection
// stays usable. A handler's error comes back as an *Error, beside a Message that has only Metadata. If
// the connection ends, the error says why, and the handler may or may not have run: the call is never
// sent again.
func (c *Client) Call(ctx context.Context, method string, request Message) (Message, error) {
	var x exchange
	err := x.begin(&c.meters.calls, method, &request)
	if err == nil {
		err = c.onSession(ctx, func(s *Session) error { return s.call(ctx, &x) })
	}
	x.end(&c.meters.calls, err)
	return x.reply, err
}

// Open starts a stream, whose handler gets the metadata. It does not wait for the server, so an unknown
// method shows in Recv. While the connection has as many streams as the server allows, Open waits.
//
// The context covers the whole stream, as it does a call. A server of the first release has no streams,
// and the error then matches errors.ErrUnsupported.
func (c *Client) Open(ctx context.Context, method string, metadata Metadata) (stream *ClientStream, err error) {
	began := clock()
	c.meters.streams.begin()
	if err = checkRequest(method, &Message{Metadata: metadata}); err == nil {
		err = c.onSession(ctx, func(s *Session) (err error) {
			stream, err = s.open(ctx, method, metadata, began)
			return err
		})
	}
	if err != nil {
		c.meters.streams.end(clock()-began, err)
	}
	return stream, err
}

// onSession calls use again for as long as it finds its session retired.
func (c *Client) onSession(ctx context.Context, use func(*Session) error) error {
	for {
		s, err := c.Session(ctx)
		if err == nil {
			err = use(s)
		}
		if err != errRetired { //nolint:errorlint // it is never wrapped
			return err
		}
	}
}

// Alloc returns a buffer for a request's body, as channel.Conn.Alloc does. The buffer outlives the
// connection.
func (c *Client) Alloc(ctx context.Context, n int) (buffer.Buffer, error) {
	for {
		s, err := c.Session(ctx)
		if err != nil {
			return buffer.Buffer{}, err
		}
		if b, err := s.Conn().Alloc(ctx, n); err == nil || !s.retired.Load() {
			return b, err
		}
	}
}

// Session returns the connection that calls now use. Make a call on it, and not on the client, if the
// call carries a grant or relies on what earlier calls left at the server.
func (c *Client) Session(ctx context.Context) (*Session, error) {
	return c.connector.session(ctx, c.failFast.Load())
}

// Conn returns the Conn of the client's Session. Grants end with their connection, which the client
// closes once a server that shuts down has answered its calls.
func (c *Client) Conn(ctx context.Context) (*channel.Conn, error) {
	s, err := c.Session(ctx)
	if err != nil {
		return nil, err
	}
	return s.Conn(), nil
}

// Stats takes a snapshot of the client's counters, which include those of its sessions.
func (c *Client) Stats() ClientStats {
	m := &c.meters
	return ClientStats{
		Connects: m.connects.Load(), ConnectsFailed: m.connectsFailed.Load(),
		Calls: m.calls.snapshot(), Streams: m.streams.snapshot(),
	}
}

// Close fails the calls and streams in flight with an error that matches net.ErrClosed, which cancels
// their handlers, and waits until the connection is closed, as channel.Conn.Close does. It returns nil,
// and is safe to call twice.
func (c *Client) Close() error {
	c.connector.close()
	return nil
}

func labels(role string, more ...string) context.Context {
	return pprof.WithLabels(context.Background(), pprof.Labels(append(more, "verbena", role)...))
}
