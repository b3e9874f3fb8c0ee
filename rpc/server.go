package rpc

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/panjf2000/ants/v2"

	"github.com/verbena-rdma/verbena/channel"
)

// A Server answers calls and serves streams. Its methods are safe from many goroutines. An idle
// connection has no goroutine, and no worker ever waits for a client to take a reply.
type Server struct {
	config  ServerConfig
	pool    *ants.Pool
	task    func() // work, bound once
	drained chan struct{}
	close   func()

	// mu guards the rest, and the state of every peer and call.
	mu             sync.Mutex
	calls, streams methodTable
	onConnect      func(context.Context, *channel.Conn) context.Context
	listeners      map[*channel.Listener]struct{}
	peers          map[*peer]struct{} // each until it is closed, and its handlers have returned
	draining       bool
	scheduler      scheduler
	unknownMethods uint64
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
		config: settings, pool: pool, drained: make(chan struct{}), scheduler: scheduler{limit: settings.Workers},
		calls: methodTable{}, streams: methodTable{}, listeners: map[*channel.Listener]struct{}{}, peers: map[*peer]struct{}{},
	}
	s.task, s.close = s.work, sync.OnceFunc(s.cutOff)
	return s, nil
}

// Handle registers the handler of a method, also while the server runs. It panics if the name is
// empty, longer than MaxLongMethodSize or taken, or the handler is nil.
func (s *Server) Handle(name string, handler Handler) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls.add(&method{name: name, call: handler})
}

// HandleStream is Handle for a stream. A name may have a handler of each kind.
func (s *Server) HandleStream(name string, handler StreamHandler) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.streams.add(&method{name: name, stream: handler})
}

// OnConnect keeps state for each connection that is accepted from now on. Serve calls connected before
// the connection's first handler, and the handlers' contexts have the values of the context that it returns.
// The context that it is given ends once the connection is closed and its last handler has returned, so
// context.AfterFunc can free that state.
func (s *Server) OnConnect(connected func(ctx context.Context, conn *channel.Conn) context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.onConnect = connected
}

// Serve accepts connections until the listener fails, and then closes it. After Shutdown or Close
// it returns ErrServerClosed at once, without waiting for them. A server may serve many listeners.
func (s *Server) Serve(ln *channel.Listener) error {
	defer ln.Close()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.listeners, ln)
	}()
	s.mu.Lock()
	s.listeners[ln] = struct{}{}
	draining := s.draining
	s.mu.Unlock()
	for !draining {
		conn, err := ln.Accept(context.Background())
		s.mu.Lock()
		connected := s.onConnect
		draining = s.draining
		s.mu.Unlock()
		if err == nil {
			s.admit(newPeer(s, conn, connected))
		} else if !draining {
			return err
		}
	}
	return ErrServerClosed
}

func (s *Server) admit(p *peer) {
	s.mu.Lock()
	if s.draining {
		s.mu.Unlock()
		p.close() // it was not greeted, so it has sent no call
		return
	}
	s.peers[p] = struct{}{}
	p.post(s.config.limits().hello())
	s.mu.Unlock()
	p.link.conn.OnReadable(nil, p.read)
}

// Stats takes a snapshot. Its cost grows with the number of connections and methods.
func (s *Server) Stats() ServerStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := ServerStats{
		BusyWorkers: s.scheduler.busy, UnknownMethods: s.unknownMethods, Calls: s.calls.stats(), Streams: s.streams.stats(),
	}
	for p := range s.peers {
		stats.Queued += p.waiting.len
		if !p.closed {
			stats.Conns++
		}
	}
	return stats
}

// Shutdown closes the listeners, tells each client to start no more calls or streams, and waits until
// those in flight have ended, their clients have hung up and every handler has returned. If ctx ends
// first, it does what Close does, without waiting for any client, and returns the context's error.
func (s *Server) Shutdown(ctx context.Context) error {
	defer s.close()
	s.drain()
	select {
	case <-s.drained:
		return nil
	case <-ctx.Done():
		s.abortConns()
		return ctx.Err()
	}
}

// Close closes the listeners and connections, and ends the handlers' contexts. It does not wait
// for handlers, so one may call it; a Shutdown afterwards does wait. A client that does not answer holds it
// up for its endpoint's Config.Linger. It returns nil, and is safe to call twice.
func (s *Server) Close() error {
	s.close()
	return nil
}

func (s *Server) drain() {
	s.mu.Lock()
	if !s.draining {
		s.draining = true
		for p := range s.peers {
			p.post(header{kind: kindGoAway})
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
	if s.draining && len(s.peers) == 0 && !isClosed(s.drained) {
		close(s.drained)
	}
}

// abortConns spares their Close the wait for a client that does not answer.
func (s *Server) abortConns() {
	var aborting sync.WaitGroup
	s.mu.Lock()
	for p := range s.peers {
		p.dropCalls()
		aborting.Go(p.link.conn.Abort)
	}
	s.mu.Unlock()
	aborting.Wait()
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
