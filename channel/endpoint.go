package channel

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"runtime/pprof"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/session"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/reactor"
)

// An Endpoint owns the reactors, devices and pools that its connections share. A process usually
// needs one.
type Endpoint struct {
	settings *settings
	host     handshake.Host
	accepts  *handshake.Limiter // of the handshakes that are running
	budgets  session.Budgets

	transport *rc.Transport
	reactors  []*reactor.Reactor
	shards    []*rc.Shard   // one for each reactor
	turn      atomic.Uint32 // picks the shard of the next connection

	// open ends, with net.ErrClosed, when the endpoint starts to close.
	open     context.Context
	refuse   context.CancelCauseFunc
	calls    sync.WaitGroup // dials and registrations in progress
	janitor  sync.WaitGroup
	closing  chan struct{} // stops the janitor
	close    func() error
	failures errorList // of teardowns that no Close was waiting for

	mu        sync.Mutex
	listeners map[*Listener]struct{}
	conns     map[*Conn]struct{} // established, and not closed by their user
	admitted  int                // connections that count towards MaxConns
	past      ConnStats          // of the connections that were closed
	counts    connCounts
}

// Open creates an endpoint. Devices are opened when a connection first needs them, unless the
// transport is RDMA: then Open says why no device can be used. On other systems than Linux the
// error matches errors.ErrUnsupported.
func Open(config *Config) (*Endpoint, error) {
	settings, err := newSettings(config)
	if err != nil {
		return nil, fmt.Errorf("open endpoint: %w", err)
	}
	ep := &Endpoint{
		settings:  settings,
		host:      handshake.IdentifyHost(settings.hooks.Host),
		accepts:   handshake.NewRunLimiter(settings.MaxHandshakes),
		closing:   make(chan struct{}),
		listeners: map[*Listener]struct{}{},
		conns:     map[*Conn]struct{}{},
	}
	ep.transport = rc.New(rc.Config{
		Shards: settings.Reactors, MaxPinned: settings.MaxPinned, PeerTimeout: settings.PeerTimeout,
		Waiting:      completion.Waiting{Spin: settings.Spin, BusyPoll: settings.BusyPoll},
		TrafficClass: settings.TrafficClass, ServiceLevel: settings.ServiceLevel,
		Hooks: settings.hooks, Logger: settings.Logger, Report: ep.failures.add,
	})
	ep.open, ep.refuse = context.WithCancelCause(context.Background())
	ep.close = sync.OnceValue(ep.shut)
	if err := ep.start(); err != nil {
		return nil, errors.Join(fmt.Errorf("open endpoint: %w", err), ep.Close())
	}
	return ep, nil
}

func (ep *Endpoint) start() error {
	for range ep.settings.Reactors {
		r, err := reactor.New()
		if err != nil {
			return err
		}
		ep.reactors, ep.shards = append(ep.reactors, r), append(ep.shards, ep.transport.NewShard(r))
	}
	if ep.settings.Transport == RDMA {
		if err := ep.shards[0].CheckNIC(ep.settings.selectors); err != nil {
			return err
		}
	}
	ep.janitor.Go(labelled("janitor", ep.maintain))
	return nil
}

// labelled gives a goroutine its own profiler label, in place of those of whoever started it.
func labelled(role string, run func()) func() {
	return func() {
		pprof.Do(context.Background(), pprof.Labels("verbena", role), func(context.Context) { run() })
	}
}

func (ep *Endpoint) nextShard() *rc.Shard { return ep.shards[ep.turn.Add(1)%uint32(len(ep.shards))] }

// enter counts a call that uses the shards and then calls ep.calls.Done, unless the endpoint
// is closing.
func (ep *Endpoint) enter() error {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	if ep.open.Err() != nil {
		return net.ErrClosed
	}
	ep.calls.Add(1)
	return nil
}

// reserve takes one of MaxConns for a handshake, which passes it to adopt or to unreserve.
func (ep *Endpoint) reserve() error {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	if limit := ep.settings.MaxConns; limit > 0 && ep.admitted >= limit {
		return fmt.Errorf("the endpoint is at its limit of %d connections (Config.MaxConns)", limit)
	}
	ep.admitted++
	return nil
}

func (ep *Endpoint) unreserve() {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	ep.admitted--
}

func (ep *Endpoint) adopt(c *Conn) {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	ep.conns[c], c.forgotten = struct{}{}, make(chan struct{})
	ep.counts.opened++
}

func (ep *Endpoint) forget(c *Conn) {
	stats := c.Stats()
	ep.mu.Lock()
	defer ep.mu.Unlock()
	if _, known := ep.conns[c]; known {
		delete(ep.conns, c)
		close(c.forgotten)
		ep.admitted--
		ep.past.add(stats)
	}
}

func (ep *Endpoint) isOpen(c *Conn) bool {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	_, open := ep.conns[c]
	return open
}

func (ep *Endpoint) openConns() []*Conn {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	return slices.Collect(maps.Keys(ep.conns))
}

// stopAdmitting closes the listeners, and ends the handshakes in progress.
func (ep *Endpoint) stopAdmitting() error {
	ep.mu.Lock()
	ep.refuse(net.ErrClosed)
	listeners := slices.Collect(maps.Keys(ep.listeners))
	ep.mu.Unlock()
	var err error
	for _, ln := range listeners {
		err = errors.Join(err, ln.Close())
	}
	ep.calls.Wait()
	return err
}

// Close closes every listener and connection as their own Close does, and frees everything. It
// returns an error if messages that Send accepted may not have arrived. Buffers that the user
// holds stay readable, and are unmapped when they are released. It is safe to call twice.
func (ep *Endpoint) Close() error { return ep.close() }

func (ep *Endpoint) shut() error {
	err := ep.stopAdmitting()
	close(ep.closing)
	ep.janitor.Wait()
	conns := ep.openConns()
	for _, c := range conns {
		c.session.BeginClose()
	}
	for _, c := range conns {
		ep.failures.add(c.lossOnly(c.finishClose()))
	}
	ep.transport.Wait()
	for i, s := range ep.shards {
		err = errors.Join(err, s.Close(), ep.reactors[i].Close())
	}
	return errors.Join(ep.failures.join(), err)
}

// Shutdown closes the listeners and refuses new dials, waits until Close has been called on each
// connection, and then closes the endpoint. If ctx ends first, it cuts off the
// connections that remain and returns the context's error.
func (ep *Endpoint) Shutdown(ctx context.Context) error {
	err := ep.stopAdmitting()
	var late error
	for _, c := range ep.openConns() {
		select {
		case <-c.forgotten:
		case <-ctx.Done():
			if ep.isOpen(c) {
				late = ctx.Err()
				c.session.Abort(net.ErrClosed)
			}
		}
	}
	if closeErr := ep.Close(); late == nil {
		return errors.Join(err, closeErr)
	}
	return late
}

// An errorList keeps the first few of what may be thousands of errors.
type errorList struct {
	mu      sync.Mutex
	first   []error
	dropped int
}

func (l *errorList) add(err error) {
	if err == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.first) < 4 {
		l.first = append(l.first, err)
	} else {
		l.dropped++
	}
}

func (l *errorList) join() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.dropped > 0 {
		return fmt.Errorf("%w\nand %d more", errors.Join(l.first...), l.dropped)
	}
	return errors.Join(l.first...)
}
