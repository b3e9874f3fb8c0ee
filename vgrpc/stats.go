package vgrpc

import (
	"context"
	"time"

	"google.golang.org/grpc/stats"

	"github.com/verbena-rdma/verbena/channel"
)

// observers passes events to each of several stats handlers. A caller makes an event only if there are any.
type observers []stats.Handler

func (o observers) tagCall(ctx context.Context, info stats.RPCTagInfo) context.Context {
	for _, h := range o {
		ctx = h.TagRPC(ctx, &info)
	}
	return ctx
}

func (o observers) tell(ctx context.Context, event stats.RPCStats) {
	for _, h := range o {
		h.HandleRPC(ctx, event)
	}
}

func (o observers) sent(ctx context.Context, client bool, message any, size int) {
	if len(o) > 0 {
		o.tell(ctx, &stats.OutPayload{Client: client, Payload: message, Length: size, CompressedLength: size, WireLength: size, SentTime: time.Now()})
	}
}

func (o observers) received(ctx context.Context, client bool, message any, size int) {
	if len(o) > 0 {
		o.tell(ctx, &stats.InPayload{Client: client, Payload: message, Length: size, CompressedLength: size, WireLength: size, RecvTime: time.Now()})
	}
}

// connected returns the connection's context, and what to call at its end.
func (o observers) connected(ctx context.Context, client bool, conn *channel.Conn) (_ context.Context, ended func()) {
	for _, h := range o {
		ctx = h.TagConn(ctx, &stats.ConnTagInfo{RemoteAddr: conn.RemoteAddr(), LocalAddr: conn.LocalAddr()})
	}
	tell := func(event stats.ConnStats) {
		for _, h := range o {
			h.HandleConn(ctx, event)
		}
	}
	tell(&stats.ConnBegin{Client: client})
	return ctx, func() { tell(&stats.ConnEnd{Client: client}) }
}
