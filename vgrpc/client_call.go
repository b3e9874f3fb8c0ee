package vgrpc

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/rpc"
)

// A clientCall is what unary and streaming calls have in common. It makes attempts, each from pick to
// endAttempt, until one is sent.
type clientCall struct {
	caller   *caller
	desc     *grpc.StreamDesc
	method   string
	given    []grpc.CallOption
	options  callOptions
	refused  error // why the options are
	parent   context.Context
	retrying bool

	// These belong to the attempt.
	ctx             context.Context // as the stats handlers have tagged it
	began           time.Time       // if there are any
	route           *route
	header, trailer rpc.Metadata
	gotHeader       bool
}

func (c *clientCall) init(ctx context.Context, from *caller, desc *grpc.StreamDesc, method string, options []grpc.CallOption) {
	c.caller, c.desc, c.method, c.given, c.parent = from, desc, method, options, ctx
	c.refused = c.options.parse(options)
}

func (c *clientCall) observers() observers { return c.caller.config.StatsHandlers }

// pick begins an attempt, unless its route is a plain one: grpc-go then does all the rest.
func (c *clientCall) pick() (r *route, err error) {
	if len(c.observers()) > 0 {
		c.began = time.Now()
	}
	if err = c.refused; err == nil {
		r, err = c.caller.pick(c.parent, &c.options)
	}
	c.ctx, c.route = c.parent, r
	if len(c.observers()) > 0 && (r == nil || r.plain == nil) {
		failFast := !c.options.waitForReady
		c.ctx = c.observers().tagCall(c.ctx, stats.RPCTagInfo{FullMethodName: c.method, FailFast: failFast})
		c.observers().tell(c.ctx, &stats.Begin{
			Client: true, BeginTime: c.began, FailFast: failFast, IsTransparentRetryAttempt: c.retrying,
			IsClientStream: c.desc.ClientStreams, IsServerStream: c.desc.ServerStreams,
		})
	}
	return r, err
}

// requestFields appends the metadata of the request.
func (c *clientCall) requestFields(fields rpc.Metadata) (_ rpc.Metadata, err error) {
	authority := cmp.Or(c.options.authority, c.caller.authority)
	if err := c.checkAuthority(); err != nil {
		return nil, err
	}
	fields = append(fields, rpc.Field{Key: authorityKey, Value: authority},
		rpc.Field{Key: contentTypeKey, Value: contentType(c.options.subtype)}, rpc.Field{Key: userAgentKey, Value: c.caller.userAgent})
	own := len(fields)

	request := credentialRequest{credentials.RequestInfo{Method: c.method, AuthInfo: c.route.peer.AuthInfo}, authority}
	for _, given := range c.caller.config.Credentials {
		if fields, err = request.appendFields(c.ctx, fields, given, codes.Unauthenticated); err != nil {
			return nil, err
		}
	}
	if given := c.options.credentials; given != nil {
		if fields, err = request.appendFields(c.ctx, fields, c.caller.config.guard(given), codes.Internal); err != nil {
			return nil, err
		}
	}
	md, _ := metadata.FromOutgoingContext(c.ctx)
	fields = appendMetadata(fields, md)
	if err := cmp.Or(checkFields(fields[own:]), checkMetadataSize(fields)); err != nil {
		return nil, err
	}
	if len(c.observers()) > 0 {
		header := metadata.Join(md, metadata.Pairs(userAgentKey, c.caller.userAgent))
		c.observers().tell(c.ctx, &stats.OutHeader{
			Client: true, FullMethod: c.method, Authority: authority, Header: header,
			RemoteAddr: c.route.peer.Addr, LocalAddr: c.route.peer.LocalAddr,
		})
	}
	return fields, nil
}

// checkAuthority keeps a call from naming a server that its peer has not proved to be.
func (c *clientCall) checkAuthority() error {
	if c.options.authority == "" {
		return nil
	}
	if proof, ok := c.route.peer.AuthInfo.(credentials.AuthorityValidator); ok {
		if err := proof.ValidateAuthority(c.options.authority); err != nil {
			return status.Errorf(codes.Unavailable, "failed to validate authority %q: %v", c.options.authority, err)
		}
	}
	return nil
}

var spareFields = sync.Pool{New: func() any { return new([16]rpc.Field) }}

func (c *clientCall) unary(request, reply any) error {
	scratch, _ := spareFields.Get().(*[16]rpc.Field)
	defer spareFields.Put(scratch)
	fields, err := c.requestFields(scratch[:0])
	if err != nil {
		return err
	}
	body, err := c.options.codec.marshal(c.route.session.Conn(), request)
	if err != nil {
		return err
	}
	c.observers().sent(c.ctx, true, request, body.Len())
	answer, err := c.route.session.Call(c.ctx, c.method, rpc.Message{Body: body, Metadata: fields})
	header, trailer, divided := splitReply(answer.Metadata)
	if divided || err == nil {
		c.noteHeader(header)
	}
	defer c.noteTrailer(trailer, err)
	if err != nil {
		return c.statusOf(err)
	}
	defer answer.Body.Release()
	return c.unmarshal(answer, reply)
}

func (c *clientCall) unmarshal(m rpc.Message, into any) error {
	err := c.options.codec.unmarshal(m.Body.Bytes(), into)
	if err == nil {
		c.observers().received(c.ctx, true, into, m.Body.Len())
	}
	return err
}

func (c *clientCall) noteHeader(header rpc.Metadata) {
	c.header, c.gotHeader = header, true
	if len(c.observers()) > 0 {
		c.observers().tell(c.ctx, &stats.InHeader{Client: true, Header: toMD(header), WireLength: header.Size()})
	}
}

// noteTrailer takes the results of the rpc call, which has a trailer if the server has answered.
func (c *clientCall) noteTrailer(trailer rpc.Metadata, err error) {
	c.trailer = trailer
	if len(c.observers()) == 0 {
		return
	}
	if _, failed := errors.AsType[*rpc.Error](err); err == nil || failed || errors.Is(err, rpc.ErrUnknownMethod) {
		c.observers().tell(c.ctx, &stats.InTrailer{Client: true, Trailer: toMD(trailer), WireLength: trailer.Size()})
	}
}

// statusOf translates an error of package rpc, but leaves io.EOF.
func (c *clientCall) statusOf(err error) error {
	switch {
	case err == io.EOF: //nolint:errorlint // it is never wrapped
		return err
	case errors.Is(err, rpc.ErrUnknownMethod):
		return unknownMethodError(c.method)
	case errors.Is(err, net.ErrClosed) && c.caller.balancer.open.Err() != nil:
		return errClientClosed
	}
	return statusOf(err)
}

// endAttempt returns the call's error. Unless it sets retrying, the call is over.
func (c *clientCall) endAttempt(err error) error {
	c.retrying = mayRetry(err, c.route, &c.options)
	if err != nil {
		err = status.Convert(err).Err()
	}
	if c.route != nil {
		c.route.leave()
	}
	if len(c.observers()) > 0 {
		c.observers().tell(c.ctx, &stats.End{Client: true, BeginTime: c.began, EndTime: time.Now(), Trailer: toMD(c.trailer), Error: err})
	}
	if !c.retrying {
		c.giveResults()
		tellFinished(c.given, err)
	}
	return err
}

// giveResults serves the options that ask for them.
func (c *clientCall) giveResults() {
	if c.route == nil {
		return
	}
	for _, option := range c.given {
		switch option := option.(type) {
		case grpc.HeaderCallOption:
			*option.HeaderAddr = nil
			if c.gotHeader {
				*option.HeaderAddr = toMD(c.header)
			}
		case grpc.TrailerCallOption:
			*option.TrailerAddr = toMD(c.trailer)
		case grpc.PeerCallOption:
			*option.PeerAddr = *c.route.peer
		}
	}
}
