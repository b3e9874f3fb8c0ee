package channel

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/reactor"
)

const (
	// cqEntries, like maxSlots, is one short of a power of two, which mlx5 would double.
	cqEntries = 8191
	// softCQEntries is more than busy connections use. The soft device's queue grows only as it fills,
	// and with few entries to go round, each would cost an ack and a write of its own.
	softCQEntries = 1 << 20
	// maxReserve is how many frames can be staged at once when the pinned pool has no room.
	maxReserve = 8
)

// A card is an open device with what its connections share: one protection domain, completion
// queue, shared receive queue and pool.
type card struct {
	shard     *shard
	transport Transport
	name      string
	device    driver.Device
	attr      driver.DeviceAttr
	users     atomic.Int32
	failed    atomic.Pointer[error]
	events    *reactor.Source
	reading   sync.Mutex // async events, so that whoever finds none knows that all were handled

	// Listing addresses needs only the device, so the rest is made by equip, for the first
	// connection, and does not change after ready is set.
	setup   sync.Mutex
	ready   atomic.Bool
	undo    []func() error // in the order of creation
	domain  *mem.Domain
	budget  *mem.Budget
	limit   int // of the pinned pool
	pinned  *mem.Pool
	reserve *mem.Pool
	queue   *completion.Queue
	burst   int // how many packs go out alone before the next waits for company

	entries     entryBudget
	entryLine   line
	reserveLine line
	lanes       lanes

	inline     atomic.Int32 // indexes inlineSizes: the first that the device has not refused
	poolMisses atomic.Uint64
	lastID     atomic.Uint32
	noLastWQE  atomic.Bool // the device has been seen not to raise that event
	sawLastWQE atomic.Bool
	receivers  receivers
	conns      map[uint32]*Conn // by queue pair number, under the queue's lock
	connCount  atomic.Int32     // its length, for readers without that lock
	recent     *Conn            // the last one looked up, likewise
	statusErrs map[driver.Status]uint64
}

func openCard(s *shard, transport Transport, name string) (*card, error) {
	device, err := s.driverFor(transport).Open(name)
	if err != nil {
		return nil, fmt.Errorf("open device %s: %w", name, err)
	}
	c := &card{shard: s, transport: transport, name: name, device: device, attr: device.Attr()}
	c.lastID.Store(rand.Uint32())
	c.setup.Lock() // see silence
	defer c.setup.Unlock()
	if c.events, err = s.reactor.Watch(device.AsyncFD(), c.handleEvents); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return c, nil
}

func (c *card) release() { c.users.Add(-1) }

// failure says why the card can carry no more connections.
func (c *card) failure() error {
	if err := c.failed.Load(); err != nil {
		return *err
	}
	return nil
}

// equip makes what connections share, unless it exists. If it fails, nothing is left of it.
func (c *card) equip() error {
	c.setup.Lock()
	defer c.setup.Unlock()
	if c.ready.Load() {
		return nil
	}
	if err := c.build(); err != nil {
		return errors.Join(fmt.Errorf("device %s: %w", c.name, c.explainPinning(err)), c.dismantle())
	}
	c.ready.Store(true)
	return nil
}

func (c *card) build() error {
	ep := c.shard.ep
	if c.attr.MaxSRQDepth == 0 {
		return fmt.Errorf("it has no shared receive queues: %w", errors.ErrUnsupported)
	}
	pd, err := c.device.AllocPD()
	if err != nil {
		return fmt.Errorf("allocate protection domain: %w", err)
	}
	c.undo = append(c.undo, pd.Close)

	// No region has remote rights: a peer gets in only through a window.
	var access driver.Access
	if c.attr.Capabilities.Has(driver.CapWindows) {
		access = driver.AccessWindowBind
	}
	c.budget, c.limit = ep.pinned, ep.pinnedLimit
	if c.transport != RDMA { // the soft device pins nothing
		c.budget, c.limit = mem.NewBudget(math.MaxInt), ep.settings.MaxPinned
	}
	c.domain = mem.NewPrivateDomain(pd, access, c.budget)
	c.pinned = mem.NewPool(mem.PoolConfig{Limit: max(c.limit, minPinned), Access: driver.AccessLocalWrite, Domain: c.domain})
	reserveBlocks := min(max(c.limit/slotSize/16/ep.settings.Reactors, 2), maxReserve)
	c.reserve = mem.NewPool(mem.PoolConfig{Limit: reserveBlocks * slotSize, Access: driver.AccessLocalWrite, Domain: c.domain})
	c.undo = append(c.undo, c.domain.Close, c.pinned.Close, c.reserve.Close)
	if err := c.fillReserve(reserveBlocks); err != nil {
		return err
	}

	events, err := completion.NewChannel(c.device, c.shard.reactor)
	if err != nil {
		return err
	}
	c.undo = append(c.undo, events.Close)
	if c.burst = burstBeforePacking; c.transport == SHM {
		c.burst = floodBeforePacking
	}
	c.conns, c.statusErrs = map[uint32]*Conn{}, map[driver.Status]uint64{}
	c.receivers, c.lanes = receivers{card: c}, lanes{byPeer: map[driver.GID]*lane{}}
	entries := min(cqEntries, c.attr.MaxCQEntries)
	if c.transport != RDMA {
		entries = min(softCQEntries, c.attr.MaxCQEntries)
	}
	c.queue, err = events.NewQueue(completion.Config{
		Entries: entries, Vector: c.shard.index % max(1, c.attr.CompVectors),
		Spin: ep.settings.Spin, BusyPoll: ep.settings.BusyPoll,
		Backlog: func() int { return max(min(entries, cqEntries), c.entries.taken()+maxSlots) },
	}, c)
	if err != nil {
		return err
	}
	c.undo = append(c.undo, c.queue.Close, c.receivers.close)
	if err := c.receivers.open(entries / 2); err != nil {
		return err
	}
	c.entries.init(entries - c.receivers.capacity)
	return nil
}

// fillReserve maps n blocks, which the pool then keeps.
func (c *card) fillReserve(n int) error {
	if n == 0 {
		return nil
	}
	block, err := c.reserve.TryGet(slotSize)
	if err != nil {
		return err
	}
	defer block.Unref()
	return c.fillReserve(n - 1)
}

// explainPinning names the limit behind an exhausted budget.
func (c *card) explainPinning(err error) error {
	if !errors.Is(err, mem.ErrExhausted) {
		return err
	}
	if limit, ok := mem.MemlockLimit(); ok && c.limit < c.shard.ep.settings.MaxPinned {
		return &driver.MemlockError{Limit: limit, Wanted: minPinned}
	}
	return fmt.Errorf("%w within Config.MaxPinned of %d bytes", err, c.limit)
}

func (c *card) dismantle() error {
	var err error
	for _, undo := range slices.Backward(c.undo) {
		err = errors.Join(err, undo())
	}
	c.undo = nil
	return err
}

func (c *card) close() error {
	return errors.Join(c.events.Close(), c.dismantle(), c.device.Close())
}

// alloc returns pinned memory if the budget allows, and otherwise plain memory.
func (c *card) alloc(n int) (*mem.Block, error) {
	if n <= max(c.limit/4, slotSize) {
		if block, err := c.pinned.TryGet(n); err == nil {
			return block, nil
		}
		c.poolMisses.Add(1)
	}
	return c.shard.plain.TryGet(n)
}

// pin registers the chunk under a block, if that is allowed and leaves room for others. It can
// take long, so it is called outside locks. What stays unregistered is copied, or pinned in pieces.
func (c *card) pin(block *mem.Block) {
	if _, ok := block.Chunk().Registered(c.domain); ok {
		return
	}
	if c.transport != RDMA || block.Chunk().Borrowed() || len(block.Bytes()) <= c.limit/2 {
		_, _ = block.Chunk().Register(c.domain)
	}
}
