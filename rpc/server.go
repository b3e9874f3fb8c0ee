package rpc

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/panjf2000/ants/v2"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

// A Handler answers a call. Its context has the caller's deadline, and ends when the caller gives
// up, the connection ends, the server is closed or the handler returns.
//
// The server takes the reply's Body, also if there is an error. It may be the request's own.
// A handler that calls its own server needs a second worker, and waits while there is none.
type Handler func(ctx context.Context, request *Request) (Message, error)

// A Request is a call as its handler sees it.
type Request struct {
	Method string
	// Header and Body are the caller's. The server releases Body when the handler returns, which
	// ends Header too. To keep them, keep Body.Retain().
	Header []byte
	Body   buffer.Buffer
	// Conn is the caller's connection: for Alloc, grants, its address and its TLS identity. Do not
	// send messages on it or receive them. Closing it cuts the caller off.
	Conn *channel.Conn
}

// ServerConfig configures a Server. Nil and the zero value work.
type ServerConfig struct {
	// Workers is how many handlers run at once. Connections take turns at them. The default is 256.
	Workers int
	// MaxCalls is how many calls one connection may have in flight, up to 65535, and so the most
	// workers that it can hold. Further callers wait. The default is 128.
	MaxCalls int
	// MaxBytes bounds the request bodies of those calls, at 1 GiB or less. One body that is longer
	// may be in flight beside them. A connection also starts no handler while this much of its
	// replies is unsent. The default is 64 MiB.
	MaxBytes int
	// Logger gets panics, and clients that break the protocol. The default is slog.Default, so that
	// no panic goes unseen.
	Logger *slog.Logger
}

func (c *ServerConfig) withDefaults() (ServerConfig, error) {
	config := *cmp.Or(c, &ServerConfig{})
	switch {
	case config.Workers < 0:
		return config, fmt.Errorf("rpc: Workers is %d, and cannot be negative", config.Workers)
	case config.MaxCalls < 0 || config.MaxCalls > maxSlots:
		return config, fmt.Errorf("rpc: MaxCalls is %d, and must be from 0 to %d", config.MaxCalls, maxSlots)
	case config.MaxBytes < 0 || config.MaxBytes > channel.MaxMessageSize:
		return config, fmt.Errorf("rpc: MaxBytes is %d, and must be from 0 to %d", config.MaxBytes, channel.MaxMessageSize)
	}
	config.Workers = cmp.Or(config.Workers, 256)
	config.MaxCalls = cmp.Or(config.MaxCalls, 128)
	config.MaxBytes = cmp.Or(config.MaxBytes, 64<<20)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	return config, nil
}

// A Server answers calls. Its methods are safe from many goroutines. An idle connection has no
// goroutine, and no worker ever waits for a client to take a reply.
type Server struct {
	config  ServerConfig
	pool    *ants.Pool
	task    func() // work, bound once
	drained chan struct{}
	close   func()

	// mu guards the rest, and the state of every peer and call.
	mu        sync.Mutex
	methods   map[string]*method
	listeners map[*channel.Listener]struct{}
	peers     map[*peer]struct{}
	draining  bool
	ready     queue[*peer] // those with a call that can start
	workers   int          // that run, or have been asked to
	waking    bool         // one of them has yet to look for a call
}

type method struct {
	name    string
	handler Handler
	labels  context.Context
}

// NewServer returns a server with no methods. It needs a Shutdown or a Close.
func NewServer(config *ServerConfig) (*Server, error) {
	settings, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	// A handler's panic never reaches the pool. Any other must not be swallowed with the lock held.
	// The server counts its workers itself. A pool with a cap could make Submit miss a worker's exit.
	const uncapped = -1
	pool, err := ants.NewPool(uncapped, ants.WithPanicHandler(func(value any) { panic(value) }))
	if err != nil {
		return nil, fmt.Errorf("rpc: create the pool of workers: %w", err)
	}
	s := &Server{
		config: settings, pool: pool, drained: make(chan struct{}),
		methods: map[string]*method{}, listeners: map[*channel.Listener]struct{}{}, peers: map[*peer]struct{}{},
	}
	s.task, s.close = s.work, sync.OnceFunc(s.cutOff)
	return s, nil
}

// Handle registers the handler of a method, also while the server runs. It panics if the name is
// empty, longer than MaxMethodSize or taken, or the handler is nil.
func (s *Server) Handle(name string, handler Handler) {
	if err := checkMethod(name); err != nil {
		panic(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if handler == nil {
		panic(fmt.Errorf("rpc: the handler of method %q is nil", name))
	}
	if s.methods[name] != nil {
		panic(fmt.Errorf("rpc: method %q has a handler already", name))
	}
	s.methods[name] = &method{name, handler, labels("rpc-handler", "method", name)}
}

// Serve accepts connections until the listener fails, and then closes it. After Shutdown or Close
// it returns ErrServerClosed at once, without waiting for them. A server may serve many listeners.
func (s *Server) Serve(ln *channel.Listener) error {
	defer ln.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listeners[ln] = struct{}{}
	defer delete(s.listeners, ln)
	for !s.draining {
		s.mu.Unlock()
		conn, err := ln.Accept(context.Background())
		if err == nil {
			s.admit(conn)
		}
		s.mu.Lock()
		if err != nil && !s.draining {
			return err
		}
	}
	return ErrServerClosed
}

func (s *Server) admit(conn *channel.Conn) {
	p := newPeer(s, conn)
	s.mu.Lock()
	if s.draining {
		s.mu.Unlock()
		_ = conn.Close() // it was not greeted, so it has sent no call
		return
	}
	s.peers[p] = struct{}{}
	p.post(&header{kind: kindHello, slot: uint16(s.config.MaxCalls), value: uint64(s.config.MaxBytes)}, outgoing{})
	s.mu.Unlock()
	conn.OnReadable(nil, p.read)
}

// Shutdown closes the listeners, tells each client to start no more calls, and waits until those
// in flight are answered, their clients have hung up and every handler has returned. If ctx ends
// first, it does what Close does and returns the context's error.
func (s *Server) Shutdown(ctx context.Context) error {
	defer s.close()
	s.drain()
	select {
	case <-s.drained:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close closes the listeners and connections, and ends the handlers' contexts. It does not wait
// for handlers, so one may call it; a Shutdown afterwards does wait. It returns nil, and is safe to
// call twice.
func (s *Server) Close() error {
	s.close()
	return nil
}

func (s *Server) drain() {
	s.mu.Lock()
	if !s.draining {
		s.draining = true
		for p := range s.peers {
			p.post(&header{kind: kindGoAway}, outgoing{})
		}
		s.noteIfDrained()
	}
	listeners := slices.Collect(maps.Keys(s.listeners))
	s.mu.Unlock()
	for _, ln := range listeners {
		_ = ln.Close() // it takes no more clients either way
	}
}

func (s *Server) noteIfDrained() {
	if s.draining && len(s.peers) == 0 && s.workers == 0 {
		select {
		case <-s.drained:
		default:
			close(s.drained)
		}
	}
}

func (s *Server) cutOff() {
	s.drain()
	var closing sync.WaitGroup
	s.mu.Lock()
	for p := range s.peers {
		p.dropCalls()
		closing.Go(p.close)
	}
	s.mu.Unlock()
	closing.Wait()
	s.pool.Release()
}
