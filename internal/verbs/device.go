// Package verbs is what the packages device, cq, buffer and qp share: an open device with the
// objects that it owns, and completion queues that match completions to requests.
//
// The public types are defined from these, and would show any exported field, so there is none.
//
// Locks are taken in the order: a queue pair's own, completion.Queue, hardware.EventReader, CQ,
// Window, Device.
package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/hardware"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/track"
	"github.com/verbena-rdma/verbena/reactor"
)

// A Device is a context with one protection domain. It closes whatever was made on it.
type Device struct {
	context  driver.Device
	attr     driver.DeviceAttr
	pd       driver.PD
	domain   *mem.Domain
	reactor  *reactor.Reactor
	scratch  *mem.Pool
	fallback error

	channel  *Channel // of the completion queues that name none
	events   chan driver.Event
	entered  sync.WaitGroup
	shutdown func() error

	eventReader *hardware.EventReader
	lastWQEs    hardware.LastWQEs

	mu       sync.Mutex
	closed   bool
	children map[*Child]struct{}
	monitors map[subject]*Monitor
	windows  map[uint32]*Window // those that are bound, by key
}

// Own makes a Device of context, and closes it with the Device or on failure. With a nil reactor
// the Device starts its own.
func Own(context driver.Device, r *reactor.Reactor) (*Device, error) {
	d := &Device{
		context: context, attr: context.Attr(), events: make(chan driver.Event, eventBacklog),
		children: map[*Child]struct{}{}, monitors: map[subject]*Monitor{}, windows: map[uint32]*Window{},
	}
	d.shutdown = sync.OnceValue(d.closeChildren)
	d.Adopt(stageContext, "device", context.Close)
	if err := d.build(r); err != nil {
		return nil, errors.Join(fmt.Errorf("open device %s: %w", d.attr.Name, err), d.Close())
	}
	return d, nil
}

func (d *Device) build(r *reactor.Reactor) (err error) {
	if d.reactor = r; r == nil {
		if d.reactor, err = reactor.New(); err != nil {
			return err
		}
		d.Adopt(stageReactor, "reactor", d.reactor.Close)
	}
	if d.pd, err = d.context.AllocPD(); err != nil {
		return fmt.Errorf("allocate protection domain: %w", err)
	}
	d.domain = mem.NewDomain(d.pd, 0, nil)
	d.scratch = mem.NewPool(mem.PoolConfig{Access: d.LocalAccess() &^ driver.AccessWindowBind})
	d.Adopt(stageDomain, "protection domain", func() error {
		return errors.Join(d.scratch.Close(), d.domain.Close(), d.pd.Close())
	})
	if d.channel, err = NewChannel(d, nil); err != nil {
		return err
	}
	return d.watchEvents()
}

// Context is the driver's device.
func (d *Device) Context() driver.Device { return d.context }

// Attr describes the device.
func (d *Device) Attr() driver.DeviceAttr { return d.attr }

// Domain is the protection domain, with the memory that is registered in it.
func (d *Device) Domain() *mem.Domain { return d.domain }

// Scratch has the few bytes that an atomic, an emulated operation or an emulated inline post needs.
func (d *Device) Scratch() *mem.Pool { return d.scratch }

// Fallback is why no real device was used, if the soft device stands in for it.
func (d *Device) Fallback() error { return d.fallback }

// SetFallback records that reason, before the device is shared.
func (d *Device) SetFallback(reason error) { d.fallback = reason }

// Has reports whether the device has a capability.
func (d *Device) Has(c driver.Capability) bool { return d.attr.Capabilities.Has(c) }

// AnyVector picks a completion vector at random, so that the processes of a host do not all share
// one interrupt and its core.
func (d *Device) AnyVector() int { return rand.IntN(max(d.attr.CompVectors, 1)) }

// LocalAccess is the rights of memory that can be the local end of any request.
func (d *Device) LocalAccess() driver.Access {
	access := driver.AccessLocalWrite
	if d.Has(driver.CapWindows) {
		access |= driver.AccessWindowBind
	}
	return access
}

// Enter keeps the device open until Leave. It fails once Close has begun, and may be nested.
func (d *Device) Enter() error {
	if d == nil {
		return errors.New("the device is nil")
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return fmt.Errorf("device %s: %w", d.attr.Name, net.ErrClosed)
	}
	d.entered.Add(1)
	return nil
}

// Leave undoes Enter.
func (d *Device) Leave() { d.entered.Done() }

// A Stage places an object in the order in which a device closes them.
type Stage uint8

// The stages, first to last.
const (
	StagePairPool Stage = iota
	StagePair
	StageSRQ
	stageCQ
	StageMemory
	StageAddress
	stageDomain
	stageChannel
	stageEvents
	stageContext
	stageReactor
)

// A Child is an object that its device will close, unless it is forgotten first.
type Child struct {
	device *Device
	stage  Stage
	close  func() error
	item   *track.Item
}

// Adopt has the device call closeChild when it closes. The caller is between Enter and Leave.
func (d *Device) Adopt(stage Stage, kind string, closeChild func() error) *Child {
	child := &Child{device: d, stage: stage, close: closeChild, item: track.Begin(kind)}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.children[child] = struct{}{}
	return child
}

// Forget says that the object has been closed.
func (c *Child) Forget() {
	c.item.End()
	c.device.mu.Lock()
	defer c.device.mu.Unlock()
	delete(c.device.children, c)
}

// Close closes every object of the device, and then the device. It is safe to call twice.
func (d *Device) Close() error { return d.shutdown() }

func (d *Device) closeChildren() (err error) {
	d.mu.Lock()
	d.closed = true
	d.mu.Unlock()
	d.entered.Wait()

	d.mu.Lock()
	children := slices.Collect(maps.Keys(d.children))
	d.mu.Unlock()
	slices.SortFunc(children, func(a, b *Child) int { return cmp.Compare(a.stage, b.stage) })
	for _, child := range children {
		err = errors.Join(err, child.close())
		child.Forget()
	}
	close(d.events)
	return err
}

// Limit gives a size that the user may have left at zero: then it is the default, shrunk to the
// device. One that was asked for is never changed.
func (d *Device) Limit(field string, asked, byDefault, most int) (int, error) {
	switch {
	case asked < 0:
		return 0, fmt.Errorf("%s is %d, and cannot be negative", field, asked)
	case asked > most:
		return 0, fmt.Errorf("%s is %d, above the limit of %d on device %s", field, asked, most, d.attr.Name)
	case asked == 0:
		return min(byDefault, most), nil
	}
	return asked, nil
}
