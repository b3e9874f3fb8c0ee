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

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/session"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
)

// An Endpoint owns the reactors, devices and pools that its connections share. A process usually
// needs one.
type Endpoint struct {
	settings *settings
	host     handshake.Host
	accepts  *handshake.Limiter // of the handshakes that are running
	paths    handshake.History
	budgets  session.Budgets
	registry registry

	rc     *rc.Transport
	shards []*shard
	turn   atomic.Uint32 // picks the shard of the next connection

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
		registry:  registry{limit: settings.MaxConns, members: map[member]struct{}{}},
	}
	ep.rc = rc.New(rc.Config{
		Shards: settings.Reactors, MaxPinned: settings.MaxPinned, PeerTimeout: settings.PeerTimeout,
		Waiting:      settings.waiting(),
		TrafficClass: settings.TrafficClass, ServiceLevel: settings.ServiceLevel,
		Addresses: fabric.Restriction{GIDIndex: settings.GIDIndex, PKey: settings.PKey},
		NoSRQ:     settings.disabled.srq, NoWindows: settings.disabled.windows,
		NoInline: settings.disabled.inline, StrictOrdering: settings.disabled.relaxedOrdering,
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
		s, err := ep.newShard()
		if err != nil {
			return err
		}
		ep.shards = append(ep.shards, s)
	}
	if ep.settings.Transport == RDMA {
		if err := ep.shards[0].rc.CheckNIC(ep.settings.selectors); err != nil {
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

func (ep *Endpoint) nextShard() *shard { return ep.shards[ep.turn.Add(1)%uint32(len(ep.shards))] }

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

// stopAdmitting closes the listeners, and ends the handshakes in progress.
func (ep *Endpoint) stopAdmitting() error {
	var err error
	for _, ln := range ep.refuseCalls() {
		err = errors.Join(err, ln.Close())
	}
	ep.calls.Wait()
	return err
}

// refuseCalls has new dials and listens fail, and returns the listeners that are open.
func (ep *Endpoint) refuseCalls() []*Listener {
	ep.mu.Lock()
	defer ep.mu.Unlock()
	ep.refuse(net.ErrClosed)
	return slices.Collect(maps.Keys(ep.listeners))
}

// Close closes every listener and connection as their own Close does, and frees everything. It
// returns an error if messages that Send accepted may not have arrived. Buffers that the user
// holds stay readable, and are unmapped when they are released. It is safe to call twice.
func (ep *Endpoint) Close() error { return ep.close() }

func (ep *Endpoint) shut() error {
	err := ep.stopAdmitting()
	close(ep.closing)
	ep.janitor.Wait()
	var closes []func() error
	for _, m := range ep.registry.list() {
		closes = append(closes, m.beginClose())
	}
	for _, finish := range closes {
		ep.failures.add(finish())
	}
	ep.rc.Wait()
	for _, s := range ep.shards {
		err = errors.Join(err, s.close())
	}
	return errors.Join(ep.failures.join(), err)
}

// Shutdown closes the listeners, as a stream listener's Close does, and refuses new dials. It waits until
// Close has been called on each connection, and then closes the endpoint. If ctx ends first, it cuts off the
// connections that remain and returns the context's error.
func (ep *Endpoint) Shutdown(ctx context.Context) error {
	var settling sync.WaitGroup
	for _, ln := range ep.refuseCalls() {
		settling.Go(func() { ln.settleBriefly(ctx) })
	}
	settling.Wait()
	err := ep.stopAdmitting()
	var late error
	select {
	case <-ep.registry.whenEmpty():
	case <-ctx.Done():
		for _, m := range ep.registry.list() {
			late = ctx.Err()
			m.cutOff(net.ErrClosed)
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
