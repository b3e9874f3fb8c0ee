package vgrpc

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/stats"
)

// ServerConfig configures a Server. Nil and the zero value work. Unless a field says otherwise, it holds
// for Verbena's clients and for ordinary ones alike.
type ServerConfig struct {
	// The first interceptor is the outermost.
	UnaryInterceptors  []grpc.UnaryServerInterceptor
	StreamInterceptors []grpc.StreamServerInterceptor
	StatsHandlers      []stats.Handler
	// Codec is used for every call. The default is the one that is registered for the call's content subtype.
	Codec encoding.CodecV2

	// MaxRecvMsgSize and MaxSendMsgSize bound a message. The defaults are gRPC's: 4 MiB, and no bound.
	MaxRecvMsgSize, MaxSendMsgSize int
	// MaxCalls is how many unary calls one of Verbena's clients may have in flight, up to 65535, and
	// MaxStreams how many streams. Further callers wait. Both default to 1024.
	MaxCalls, MaxStreams int

	// VerbenaOnly makes Serve refuse ordinary gRPC clients.
	VerbenaOnly bool
	// PlainOptions hold for ordinary gRPC clients alone, and so protect nothing from Verbena's. They are for
	// HTTP/2's own settings, such as keep-alives, and for grpc.Creds.
	PlainOptions []grpc.ServerOption

	// Logger gets panics, and clients that break the protocol. The default is slog.Default.
	Logger *slog.Logger
}

func (c *ServerConfig) withDefaults() (ServerConfig, error) {
	config := *cmp.Or(c, &ServerConfig{})
	switch {
	case config.MaxRecvMsgSize < 0:
		return config, fmt.Errorf("vgrpc: MaxRecvMsgSize is %d, and cannot be negative", config.MaxRecvMsgSize)
	case config.MaxSendMsgSize < 0:
		return config, fmt.Errorf("vgrpc: MaxSendMsgSize is %d, and cannot be negative", config.MaxSendMsgSize)
	}
	config.MaxRecvMsgSize = cmp.Or(config.MaxRecvMsgSize, defaultMaxRecv)
	config.MaxSendMsgSize = cmp.Or(config.MaxSendMsgSize, defaultMaxSend)
	config.MaxCalls = cmp.Or(config.MaxCalls, 1024)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	return config, cmp.Or(
		refuseNil("UnaryInterceptors", config.UnaryInterceptors, func(i grpc.UnaryServerInterceptor) bool { return i == nil }),
		refuseNil("StreamInterceptors", config.StreamInterceptors, func(i grpc.StreamServerInterceptor) bool { return i == nil }),
		refuseNil("StatsHandlers", config.StatsHandlers, isNil), refuseNil("PlainOptions", config.PlainOptions, isNil),
	)
}

func isNil[T comparable](value T) bool { return value == *new(T) }

func refuseNil[T any](field string, values []T, isNil func(T) bool) error {
	if at := slices.IndexFunc(values, isNil); at >= 0 {
		return fmt.Errorf("vgrpc: %s[%d] is nil", field, at)
	}
	return nil
}

// chainUnary returns nil for no interceptors, as generated handlers expect.
func chainUnary(interceptors []grpc.UnaryServerInterceptor) grpc.UnaryServerInterceptor {
	if len(interceptors) == 0 {
		return nil
	}
	first, rest := interceptors[0], chainUnary(interceptors[1:])
	if rest == nil {
		return first
	}
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		return first(ctx, request, info, func(ctx context.Context, request any) (any, error) { return rest(ctx, request, info, handler) })
	}
}

// intercept wraps a stream's handler.
func intercept(handler grpc.StreamHandler, info grpc.StreamServerInfo, interceptors []grpc.StreamServerInterceptor) grpc.StreamHandler {
	for _, interceptor := range slices.Backward(interceptors) {
		inner := handler
		handler = func(service any, stream grpc.ServerStream) error {
			own := info
			return interceptor(service, stream, &own, inner)
		}
	}
	return handler
}
