package vgrpc

import (
	"context"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

// Plain is the Transport of a server that is reached by ordinary gRPC.
const Plain channel.Transport = "plain"

const draining = 1 << 62

// A route is one connection to a server. Exactly one of session and plain is set.
type route struct {
	session *rpc.Session
	peer    *peer.Peer // of the session
	plain   *grpc.ClientConn

	calls atomic.Int64  // that have entered, plus draining
	idle  chan struct{} // is told when the last of them leaves a route that is draining
}

func (r *route) transport() channel.Transport {
	if r.plain != nil {
		return Plain
	}
	return r.session.Conn().Transport()
}

// enter reports whether a call may start, which must then leave.
func (r *route) enter() bool {
	if r.retired() {
		return false
	}
	if r.calls.Add(1) < draining {
		return true
	}
	r.leave()
	return false
}

func (r *route) leave() {
	if r.calls.Add(-1) == draining {
		select {
		case r.idle <- struct{}{}:
		default:
		}
	}
}

func (r *route) retired() bool {
	if r.plain != nil {
		return false
	}
	select {
	case <-r.session.Retired():
		return true
	default:
		return false
	}
}

// drain refuses further calls, and waits until those that have entered have left, or ctx ends.
func (r *route) drain(ctx context.Context) {
	if r.calls.Add(draining) != draining {
		select {
		case <-r.idle:
		case <-ctx.Done():
		}
	}
}
