package vgrpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

// A Client is a grpc.ClientConnInterface, which generated code makes its calls on. It keeps a connection to
// each of its servers, and gives calls to those that are up in turn. Its methods are safe from many goroutines.
//
// While no server is up, a call fails at once with codes.Unavailable, or waits if it has grpc.WaitForReady.
// Either kind waits for a first attempt to connect. A call that was sent is never sent again.
type Client struct {
	caller   caller
	balancer *balancer
	// front runs the interceptors, which need a real *grpc.ClientConn. The last of them takes each call to
	// caller, so it never connects.
	front *grpc.ClientConn
}

// NewClient returns a client, which connects when it is first used. It needs a Close.
//
// The address is a host and a port, or a list of them with commas between. A name stands for every address
// that DNS has for it, and is looked up again from time to time. With the prefix "passthrough:///", names
// go to the dialer as they are.
func NewClient(dialer rpc.Dialer, address string, config *ClientConfig) (*Client, error) {
	if dialer == nil {
		return nil, errors.New("vgrpc: the dialer is nil")
	}
	t, err := parseTarget(address)
	if err != nil {
		return nil, err
	}
	settings, err := config.withDefaults(t)
	if err != nil {
		return nil, err
	}
	c := &Client{balancer: newBalancer(dialer, t, &settings)}
	c.caller = caller{&settings, c.balancer, cmp.Or(settings.Authority, t.addresses[0]), settings.userAgent()}
	c.front, err = grpc.NewClient("passthrough:///"+t.addresses[0],
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return nil, errors.ErrUnsupported }),
		grpc.WithDefaultCallOptions(settings.CallOptions...),
		grpc.WithChainUnaryInterceptor(append(slices.Clone(settings.UnaryInterceptors), c.caller.invoke)...),
		grpc.WithChainStreamInterceptor(append(slices.Clone(settings.StreamInterceptors), c.caller.newStream)...))
	if err != nil {
		return nil, fmt.Errorf("vgrpc: the address %q: %w", address, err)
	}
	return c, nil
}

// Invoke makes a unary call.
func (c *Client) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	return c.front.Invoke(ctx, method, request, reply, options...)
}

// NewStream starts a streaming call. As in grpc-go, the stream holds memory until RecvMsg has returned an
// error, its context has ended, or the client is closed.
func (c *Client) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.front.NewStream(ctx, desc, method, options...)
}

// Connect has the client connect now, and does not wait for that.
func (c *Client) Connect() { c.balancer.start() }

// Servers says which servers the client knows of, in the order of their addresses, and how it reaches each.
func (c *Client) Servers() []ServerState { return c.balancer.servers() }

// Stats takes a snapshot of the calls that were given to Verbena's servers, present and past.
func (c *Client) Stats() rpc.ClientStats { return c.balancer.stats() }

// Close fails the calls in flight with codes.Canceled, and waits until the connections are closed. It returns
// nil, and is safe to call twice.
func (c *Client) Close() error {
	c.balancer.close()
	_ = c.front.Close() // only a second Close fails
	return nil
}

// Pin chooses a server as a call would, and returns a client of that one connection. The only option that
// counts is grpc.WaitForReady, and any other is refused.
func (c *Client) Pin(ctx context.Context, options ...grpc.CallOption) (*Pinned, error) {
	for _, option := range options {
		if _, ok := option.(grpc.FailFastCallOption); !ok {
			return nil, status.Errorf(codes.Unimplemented, "vgrpc: Pin cannot honour the option %T", option)
		}
	}
	var parsed callOptions
	if err := parsed.parse(slices.Concat(c.caller.config.CallOptions, options)); err != nil {
		return nil, err
	}
	r, err := c.balancer.pick(ctx, parsed.waitForReady)
	if err != nil {
		return nil, err
	}
	r.leave()
	return &Pinned{c, pinOption{route: r}}, nil
}

// A Pinned is a grpc.ClientConnInterface whose calls all use one connection, so that they reach the grants
// which belong to it. Once that has ended, or its server is stopping, they fail with codes.Unavailable. It has
// nothing to close.
type Pinned struct {
	client *Client
	option pinOption
}

type pinOption struct {
	grpc.EmptyCallOption
	route *route
}

// Conn returns the connection: for grants, block lists and Alloc. Do not send messages on it or receive
// them. It returns nil if the server is reached by ordinary gRPC.
func (p *Pinned) Conn() *channel.Conn {
	if session := p.option.route.session; session != nil {
		return session.Conn()
	}
	return nil
}

// Invoke makes a unary call.
func (p *Pinned) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	return p.client.Invoke(ctx, method, request, reply, append(slices.Clip(options), p.option)...)
}

// NewStream starts a streaming call.
func (p *Pinned) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	return p.client.NewStream(ctx, desc, method, append(slices.Clip(options), p.option)...)
}
