package vgrpc

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var errPinLost = status.Error(codes.Unavailable, "vgrpc: the pinned connection has ended, or its server is stopping")

// A caller finds each call a route, once the interceptors have run.
type caller struct {
	config               *ClientConfig
	balancer             *balancer
	authority, userAgent string
}

var unaryDesc = &grpc.StreamDesc{}

// invoke is the last of the unary interceptors.
func (c *caller) invoke(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, options ...grpc.CallOption) error {
	var call clientCall
	for call.init(ctx, c, unaryDesc, method, options); ; {
		r, err := call.pick()
		if err == nil && r.plain != nil {
			defer r.leave()
			return r.plain.Invoke(ctx, method, request, reply, c.plainOptions(&call)...)
		}
		if err == nil {
			err = call.unary(request, reply)
		}
		if err = call.endAttempt(err); !call.retrying {
			return err
		}
	}
}

// newStream is the last of the stream interceptors.
func (c *caller) newStream(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, _ grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	stream := &clientStream{}
	call := &stream.call
	for call.init(ctx, c, desc, method, options); ; {
		r, err := call.pick()
		if err == nil && r.plain != nil {
			// grpc-go calls this also if it fails to start the stream.
			return r.plain.NewStream(ctx, desc, method, append(c.plainOptions(call), grpc.OnFinish(func(error) { r.leave() }))...)
		}
		if err == nil {
			err = stream.open()
		}
		if err == nil {
			return stream, nil
		}
		if err = call.endAttempt(err); !call.retrying {
			return nil, err
		}
	}
}

// plainOptions gives a call's options for grpc-go, where a later one replaces an earlier one of its kind.
func (c *caller) plainOptions(call *clientCall) []grpc.CallOption {
	options := slices.Clip(call.given)
	if given := call.options.credentials; given != nil {
		options = append(options, grpc.PerRPCCredentials(c.config.guard(given)))
	}
	return options
}

// pick returns a route that the call has entered, or a status.
func (c *caller) pick(ctx context.Context, options *callOptions) (*route, error) {
	switch r := options.pinned; {
	case r == nil:
		return c.balancer.pick(ctx, options.waitForReady)
	case r.enter():
		return r, nil
	case c.balancer.open.Err() != nil:
		return nil, errClientClosed
	}
	return nil, errPinLost
}

// mayRetry reports whether a call was never sent, and another route may take it.
func mayRetry(err error, r *route, options *callOptions) bool {
	if err == nil || r == nil || options.pinned != nil {
		return false
	}
	_, unsent := errors.AsType[*unsentError](err)
	return unsent && r.retired()
}
