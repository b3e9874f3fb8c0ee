package vgrpc

import (
	"context"
	"crypto/tls"
	"log/slog"
	"runtime/debug"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
)

// plainServers holds grpc-go's servers for ordinary clients. Each listener has one, since it may have a TLS
// configuration of its own.
type plainServers struct {
	mu      sync.Mutex
	servers []*grpc.Server
	closed  bool
}

// add returns nil after close.
func (p *plainServers) add(config *ServerConfig, services []service, security *tls.Config) *grpc.Server {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil
	}
	server := grpc.NewServer(plainOptions(config, security)...)
	for _, s := range services {
		server.RegisterService(s.desc, s.impl)
	}
	p.servers = append(p.servers, server)
	return server
}

// close returns the servers for the caller to stop.
func (p *plainServers) close() []*grpc.Server {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	return p.servers
}

func plainOptions(config *ServerConfig, security *tls.Config) []grpc.ServerOption {
	guard := panicGuard{config.Logger}
	options := []grpc.ServerOption{
		grpc.ConnectionTimeout(10 * time.Second), // since Stop waits for handshakes
		grpc.ChainUnaryInterceptor(guard.unary), grpc.ChainUnaryInterceptor(config.UnaryInterceptors...),
		grpc.ChainStreamInterceptor(guard.stream), grpc.ChainStreamInterceptor(config.StreamInterceptors...),
		grpc.MaxRecvMsgSize(config.MaxRecvMsgSize), grpc.MaxSendMsgSize(config.MaxSendMsgSize),
	}
	for _, handler := range config.StatsHandlers {
		options = append(options, grpc.StatsHandler(handler))
	}
	if config.Codec != nil {
		options = append(options, grpc.ForceServerCodecV2(config.Codec))
	}
	if security != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(security)))
	}
	return append(options, config.PlainOptions...)
}

// A panicGuard fails a call whose handler panics, as package rpc does, where grpc-go would end the process.
type panicGuard struct{ logger *slog.Logger }

func (g panicGuard) unary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (_ any, err error) {
	defer g.catch(info.FullMethod, &err)
	return handler(ctx, request)
}

func (g panicGuard) stream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) (err error) {
	defer g.catch(info.FullMethod, &err)
	return handler(service, stream)
}

func (g panicGuard) catch(method string, err *error) {
	if value := recover(); value != nil {
		g.logger.Error("verbena: rpc handler panicked", "method", method, "panic", value, "stack", string(debug.Stack()))
		*err = errPanic
	}
}
