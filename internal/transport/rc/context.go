package rc

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/hardware"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A deviceContext is an open device, and the lifetime of what its links share.
type deviceContext struct {
	shard     *Shard
	transport wire.Transport
	name      string
	device    driver.Device
	attr      driver.DeviceAttr
	events    *hardware.EventReader
	users     atomic.Int32
	unused    int // tidyings since its last user; the shard's lock guards it
	failed    atomic.Pointer[error]

	inline   hardware.InlineLimit
	lastWQEs hardware.LastWQEs
	lastID   atomic.Uint32 // of a link

	// Listing addresses needs only the device, so the rest is made for the first link. It does not
	// change once ready is set.
	setup    sync.Mutex
	ready    atomic.Bool
	undo     []func() error // in the order of creation
	sizes    sizes
	memory   *memory
	queue    *completion.Queue
	slots    *receiveQueue // nil if links have receives of their own
	stock    *receiveStock // nil if they have not
	receives receiveMemory // whichever of the two it has
	router   *router
	send     *sendResources
}

// firstVector spreads the processes of a host over a NIC's interrupts.
var firstVector = rand.N(1 << 16)

func openContext(s *Shard, kind wire.Transport, name string) (*deviceContext, error) {
	device, err := s.owner.driverFor(kind).Open(name)
	if err != nil {
		return nil, fmt.Errorf("open device %s: %w", name, err)
	}
	c := &deviceContext{shard: s, transport: kind, name: name, device: device, attr: device.Attr()}
	if kind == wire.RDMA && s.owner.config.NoWindows {
		c.attr.Capabilities &^= driver.CapWindows
	}
	if kind == wire.RDMA && s.owner.config.NoSRQ || c.attr.Quirks.Has(driver.QuirkLosesSRQReceives) {
		c.attr.MaxSRQDepth = 0
	}
	c.lastID.Store(rand.Uint32())
	c.events, err = hardware.WatchEvents(device, s.reactor, c.handleEvent, func(err error) {
		c.retire(fmt.Errorf("device %s: %w", name, err))
	})
	if err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return c, nil
}

func (c *deviceContext) release() { c.users.Add(-1) }

// failure says why the context can carry no more links.
func (c *deviceContext) failure() error {
	if err := c.failed.Load(); err != nil {
		return *err
	}
	return nil
}

func (c *deviceContext) noteFailure(err error) {
	c.failed.CompareAndSwap(nil, &err)
	c.shard.survey.Invalidate() // the device may have other addresses when it is opened again
}

// retire ends the context and its links.
func (c *deviceContext) retire(err error) {
	c.noteFailure(err)
	c.eachLink(func(l *Link) { l.failure.Abort(transport.Definite, err) })
}

// eachLink calls visit under the poll lock.
func (c *deviceContext) eachLink(visit func(*Link)) {
	if c.ready.Load() {
		c.router.each(visit)
	}
}

// init makes what links share, unless it exists. If it fails, nothing is left of it. A NIC is first
// tried out at one of its addresses.
func (c *deviceContext) init(address fabric.Candidate) error {
	c.setup.Lock()
	defer c.setup.Unlock()
	if c.ready.Load() {
		return nil
	}
	if err := c.build(address); err != nil {
		return errors.Join(fmt.Errorf("device %s: %w", c.name, c.shard.owner.explainPinning(c.transport, err)), c.dismantle())
	}
	c.ready.Store(true)
	return nil
}

func (c *deviceContext) build(address fabric.Candidate) (err error) {
	t := c.shard.owner
	if c.attr.MaxSRQDepth == 0 && c.attr.MaxQPDepth < idleReceives {
		return fmt.Errorf("it has no shared receive queues, and its own are too short at %d: %w", c.attr.MaxQPDepth, errors.ErrUnsupported)
	}
	gbps, err := c.speed()
	if err != nil {
		return err
	}
	c.sizes = sizesFor(c.transport, c.attr, gbps, t.limitFor(c.transport), t.config.Shards)
	if t.config.NoInline || c.attr.Quirks.Has(driver.QuirkNoInline) {
		c.sizes.inline = 0
	}
	if c.transport == wire.RDMA {
		c.doWithout(t.defects.of(c, address))
	}
	if c.memory, err = newMemory(c); err != nil {
		return err
	}
	c.undo = append(c.undo, c.memory.close)

	events, err := completion.NewChannel(c.device, c.shard.reactor)
	if err != nil {
		return err
	}
	c.undo = append(c.undo, events.Close)
	c.send = newSendResources(&c.memory.staging, c.sizes.cqEntries-c.sizes.receiveEntries)
	if c.sizes.ownDepth > 0 {
		c.stock = newReceiveStock(c.memory, &c.sizes, t.config.PeerTimeout)
		c.slots, c.receives = nil, c.stock
	} else {
		c.slots = &receiveQueue{memory: c.memory, base: c.sizes.baseSlots, capacity: c.sizes.slotCapacity}
		c.receives = c.slots
	}
	c.router = newRouter(c)
	c.queue, err = events.NewQueue(completion.Config{
		Entries: c.sizes.cqEntries, Vector: (firstVector + c.shard.index) % max(1, c.attr.CompVectors), Waiting: t.config.Waiting,
		Backlog: func() int {
			return max(min(c.sizes.cqEntries, smallCQ), c.send.entries.taken()+min(c.sizes.receiveEntries, maxSlots))
		},
	}, c.router)
	if err != nil {
		return err
	}
	c.router.poll = c.queue
	c.undo = append(c.undo, c.queue.Close, c.receives.close)
	if c.stock != nil {
		return c.stock.open(c.queue)
	}
	return c.slots.open(c.queue, func(err error) { c.router.Fail(fmt.Errorf("device %s: %w", c.name, err)) })
}

func (c *deviceContext) allocPD() (driver.PD, error) {
	pd, err := c.device.AllocPD()
	if err != nil {
		return nil, fmt.Errorf("allocate protection domain: %w", err)
	}
	if wrap := c.shard.owner.config.Hooks.WrapPD; wrap != nil {
		pd = wrap(pd)
	}
	return pd, nil
}

// speed is that of a NIC's fastest active port, in Gb/s.
func (c *deviceContext) speed() (gbps float64, err error) {
	for port := 1; port <= c.attr.Ports && c.transport == wire.RDMA; port++ {
		attr, err := c.device.Port(uint8(port))
		if err != nil {
			return 0, err
		}
		if attr.State == driver.PortActive {
			gbps = max(gbps, attr.Gbps)
		}
	}
	return gbps, nil
}

func (c *deviceContext) dismantle() error {
	var err error
	for _, undo := range slices.Backward(c.undo) {
		err = errors.Join(err, undo())
	}
	c.undo = nil
	return err
}

func (c *deviceContext) close() error {
	return errors.Join(c.events.Close(), c.dismantle(), c.device.Close())
}
