package vgrpc

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

// A ServerState says how a client reaches one of its servers.
type ServerState struct {
	Address string
	// Transport is one of Verbena's, or Plain. It is empty while the server is not up.
	Transport channel.Transport
	// Err says why the last attempt to connect failed. It is nil while the server is up, and during a first attempt.
	Err error
}

// A balancer keeps a backend for each of a target's servers, and gives calls to those that are up in turn.
type balancer struct {
	dialer  rpc.Dialer
	target  target
	config  *ClientConfig
	open    context.Context
	stop    context.CancelFunc
	start   func() // begins to connect, once
	running sync.WaitGroup
	doubt   chan struct{} // tells discovery that a server is down
	turn    atomic.Uint32
	view    atomic.Pointer[view]

	mu        sync.Mutex
	members   map[string]*member // by address
	lookupErr error
	counted   map[*backend]struct{} // those that run, members or not
	past      rpc.ClientStats       // of the others
}

type member struct {
	backend *backend
	remove  context.CancelFunc
	route   *route
	err     error
}

// A view is the state of the servers, until changed is closed.
type view struct {
	routes  []*route
	err     error // set if no server is up, nor on a first attempt
	changed chan struct{}
}

func newBalancer(dialer rpc.Dialer, t target, config *ClientConfig) *balancer {
	b := &balancer{dialer: dialer, target: t, config: config, doubt: make(chan struct{}, 1), members: map[string]*member{}, counted: map[*backend]struct{}{}}
	b.open, b.stop = context.WithCancel(context.Background())
	b.view.Store(&view{changed: make(chan struct{})})
	b.start = sync.OnceFunc(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.open.Err() == nil {
			b.running.Go(func() { discover(b.open, t, config.Resolver, b.doubt, b.setLocations) })
		}
	})
	return b
}

func (b *balancer) close() {
	b.mu.Lock()
	b.stop()
	b.mu.Unlock()
	b.running.Wait()
}

// pick returns a route that the call has entered, or a status.
func (b *balancer) pick(ctx context.Context, waitForReady bool) (*route, error) {
	for {
		v := b.view.Load()
		first := uint32(0)
		if len(v.routes) > 1 {
			first = b.turn.Add(1) % uint32(len(v.routes))
		}
		for i := range v.routes {
			if r := v.routes[(int(first)+i)%len(v.routes)]; r.enter() {
				return r, nil
			}
		}
		b.start()
		switch {
		case b.open.Err() != nil:
			return nil, errClientClosed
		case v.err != nil && !waitForReady && ctx.Err() == nil:
			return nil, status.Error(codes.Unavailable, v.err.Error())
		}
		select {
		case <-v.changed:
		case <-b.open.Done():
		case <-ctx.Done():
			st := status.FromContextError(ctx.Err())
			if v.err != nil {
				return nil, status.Errorf(st.Code(), "%s while no server was up: %v", st.Message(), v.err)
			}
			return nil, st.Err()
		}
	}
}

func (b *balancer) setLocations(locations []location, lookupErr error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lookupErr = lookupErr
	for address, m := range b.members {
		if !slices.ContainsFunc(locations, func(l location) bool { return l.address == address }) {
			m.remove()
			delete(b.members, address)
		}
	}
	for _, at := range locations {
		if b.members[at.address] == nil {
			b.members[at.address] = b.add(at)
		}
	}
	b.publish()
}

func (b *balancer) add(at location) *member {
	wanted, remove := context.WithCancel(b.open)
	m := &member{backend: newBackend(b.dialer, at, b.config), remove: remove}
	m.backend.report = func(r *route, err error) {
		if wanted.Err() == nil {
			b.update(m, r, err)
		}
	}
	b.counted[m.backend] = struct{}{}
	b.running.Go(func() {
		m.backend.run(b.open, wanted)
		b.mu.Lock()
		defer b.mu.Unlock()
		b.past.Add(m.backend.client.Stats())
		delete(b.counted, m.backend)
	})
	return m
}

func (b *balancer) update(m *member, r *route, err error) {
	b.mu.Lock()
	wentDown := err != nil && m.err == nil
	m.route, m.err = r, err
	b.publish()
	b.mu.Unlock()
	switch address := m.backend.location.address; {
	case r != nil:
		b.config.Logger.Info("verbena: gRPC server is up", "remote", address, "transport", r.transport())
		return
	case wentDown:
		b.config.Logger.Warn("verbena: gRPC server is down", "remote", address, "error", err)
	}
	select {
	case b.doubt <- struct{}{}:
	default:
	}
}

func (b *balancer) publish() {
	next := &view{changed: make(chan struct{})}
	failures, connecting := b.lookupErr, false
	for _, address := range slices.Sorted(maps.Keys(b.members)) {
		switch m := b.members[address]; {
		case m.route != nil:
			next.routes = append(next.routes, m.route)
		case m.err == nil:
			connecting = true
		default:
			failures = cmp.Or(failures, m.err)
		}
	}
	if len(next.routes) == 0 && !connecting {
		next.err = cmp.Or(failures, errors.New("vgrpc: the address has no servers"))
	}
	close(b.view.Swap(next).changed)
}

func (b *balancer) servers() (states []ServerState) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, address := range slices.Sorted(maps.Keys(b.members)) {
		m := b.members[address]
		state := ServerState{Address: address, Err: m.err}
		if m.route != nil && b.open.Err() == nil {
			state.Transport = m.route.transport()
		}
		states = append(states, state)
	}
	return states
}

func (b *balancer) stats() rpc.ClientStats {
	b.mu.Lock()
	defer b.mu.Unlock()
	total := b.past
	for backend := range b.counted {
		total.Add(backend.client.Stats())
	}
	return total
}
