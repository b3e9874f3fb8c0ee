package vgrpc

import (
	"context"
	"fmt"
	"math"
	"net"
	"reflect"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

// A Server serves gRPC services to Verbena's clients and to ordinary ones. It is a grpc.ServiceRegistrar,
// and its methods are safe from many goroutines.
type Server struct {
	config   ServerConfig
	rpc      *rpc.Server
	plain    plainServers
	stopping atomic.Bool
	stopped  chan struct{}
	finish   func() // closes stopped, once

	mu       sync.Mutex
	services []service
	serving  bool
}

type service struct {
	desc *grpc.ServiceDesc
	impl any
}

// NewServer returns a server with no services. It needs a Stop or a GracefulStop.
func NewServer(config *ServerConfig) (*Server, error) {
	settings, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	// As in grpc-go, a handler never waits for another to return.
	calls, err := rpc.NewServer(&rpc.ServerConfig{
		Workers: math.MaxInt, MaxCalls: settings.MaxCalls, MaxStreams: settings.MaxStreams, Logger: settings.Logger,
	})
	if err != nil {
		return nil, err
	}
	s := &Server{config: settings, rpc: calls, stopped: make(chan struct{})}
	s.finish = sync.OnceFunc(func() { close(s.stopped) })
	calls.OnConnect(s.connected)
	return s, nil
}

func (s *Server) connected(open context.Context, conn *channel.Conn) context.Context {
	ctx := peer.NewContext(context.WithValue(context.Background(), connKey{}, conn), peerOf(conn))
	if len(s.config.StatsHandlers) > 0 {
		var ended func()
		ctx, ended = observers(s.config.StatsHandlers).connected(ctx, false, conn)
		context.AfterFunc(open, ended)
	}
	return ctx
}

// RegisterService is called by generated code. It panics if the server is serving already, the service's
// name is taken, or impl lacks one of its methods.
func (s *Server) RegisterService(desc *grpc.ServiceDesc, impl any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.serving {
		panic(fmt.Errorf("vgrpc: service %s is registered after Serve", desc.ServiceName))
	}
	for _, earlier := range s.services {
		if earlier.desc.ServiceName == desc.ServiceName {
			panic(fmt.Errorf("vgrpc: service %s is registered twice", desc.ServiceName))
		}
	}
	if impl != nil {
		if needed := reflect.TypeOf(desc.HandlerType).Elem(); !reflect.TypeOf(impl).Implements(needed) {
			panic(fmt.Errorf("vgrpc: %T does not implement %v", impl, needed))
		}
	}
	s.services = append(s.services, service{desc, impl})
	// gRPC has one form for all calls, so a client may make any of them as a call or as a stream.
	for _, m := range methodsOf(desc, impl, &s.config) {
		s.rpc.Handle(m.info.FullMethod, m.serveCall)
		s.rpc.HandleStream(m.info.FullMethod, m.serveStream)
	}
}

// GetServiceInfo describes the services by name, as the reflection service needs.
func (s *Server) GetServiceInfo() map[string]grpc.ServiceInfo {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := map[string]grpc.ServiceInfo{}
	for _, service := range s.services {
		info := grpc.ServiceInfo{Metadata: service.desc.Metadata}
		for _, m := range service.desc.Methods {
			info.Methods = append(info.Methods, grpc.MethodInfo{Name: m.MethodName})
		}
		for _, m := range service.desc.Streams {
			info.Methods = append(info.Methods, grpc.MethodInfo{Name: m.StreamName, IsClientStream: m.ClientStreams, IsServerStream: m.ServerStreams})
		}
		all[service.desc.ServiceName] = info
	}
	return all
}

// Serve accepts connections until the listener fails, and then closes it. If the server is stopped, it
// returns nil once that is done, or grpc.ErrServerStopped if it was called too late.
//
// Ordinary gRPC clients are served on the same port, unless the config says VerbenaOnly. If the listener's
// endpoint has a TLS configuration, they must use TLS and are checked by it, unless PlainOptions has grpc.Creds.
func (s *Server) Serve(ln *channel.Listener) error {
	services, err := s.beginServing()
	if err != nil {
		_ = ln.Close() // as grpc-go does
		return err
	}
	if !s.config.VerbenaOnly {
		plainListener, security := ln.Plain()
		if plain := s.plain.add(&s.config, services, security); plain != nil {
			go plain.Serve(plainListener) //nolint:errcheck // it ends with ln, whose error is reported below
		}
	}
	return s.endServing(s.rpc.Serve(ln))
}

// ServePlain is Serve for a further port that has only ordinary gRPC clients, such as probes that cannot
// use TLS. They are not checked, unless PlainOptions has grpc.Creds.
func (s *Server) ServePlain(ln net.Listener) error {
	services, err := s.beginServing()
	if err == nil {
		if plain := s.plain.add(&s.config, services, nil); plain != nil {
			return s.endServing(plain.Serve(ln))
		}
	}
	_ = ln.Close() // as grpc-go does
	return grpc.ErrServerStopped
}

func (s *Server) beginServing() ([]service, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopping.Load() {
		return nil, grpc.ErrServerStopped
	}
	s.serving = true
	return s.services, nil
}

func (s *Server) endServing(err error) error {
	if !s.stopping.Load() {
		return err
	}
	<-s.stopped
	return nil
}

// GracefulStop closes the listeners, tells each client to start no more calls, and waits until those in
// flight have ended. Stop cuts that wait short, but for the handlers' return.
func (s *Server) GracefulStop() {
	s.stopping.Store(true)
	defer s.finish()
	var plain sync.WaitGroup
	for _, server := range s.plain.close() {
		plain.Go(server.GracefulStop)
	}
	_ = s.rpc.Shutdown(context.Background()) // only its context could fail it
	plain.Wait()
}

// Stop closes the listeners and connections, and cancels the handlers. It does not wait for them, but
// may for up to 10 s for an ordinary client that has stalled in its handshake.
func (s *Server) Stop() {
	s.stopping.Store(true)
	defer s.finish()
	var plain sync.WaitGroup
	for _, server := range s.plain.close() {
		plain.Go(server.Stop)
	}
	_ = s.rpc.Close() // it cannot fail
	plain.Wait()
}

// Stats takes a snapshot of the calls of Verbena's clients.
func (s *Server) Stats() rpc.ServerStats { return s.rpc.Stats() }
