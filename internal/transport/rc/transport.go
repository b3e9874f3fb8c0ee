package rc

import (
	"cmp"
	"log/slog"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// maxKernelCalls bounds the threads that teardowns hold in the kernel.
const maxKernelCalls = 8

// Config is what the transport needs of an endpoint's settings.
type Config struct {
	Shards int
	// MaxPinned is zero for the default.
	MaxPinned                  int
	Waiting                    completion.Waiting
	PeerTimeout                time.Duration
	TrafficClass, ServiceLevel uint8
	Addresses                  fabric.Restriction
	// These make a NIC play a lesser one.
	NoSRQ, NoWindows, NoInline, StrictOrdering bool

	Hooks  hooks.Set
	Logger *slog.Logger
	// Report is told of each failure to free something, for which no caller waits. It may not block.
	Report func(error)
}

// A Transport is what the shards of one endpoint share.
type Transport struct {
	config      Config
	pinned      *mem.Budget // of the NICs
	pinnedLimit int
	memlock     uint64 // the process's limit, if that is what bounds pinnedLimit
	lockLimited bool   // the process has such a limit at all
	kernelCalls chan struct{}
	links       sync.WaitGroup
	shards      []*Shard
	defects     defects
}

// New returns a transport with no shards yet.
func New(config Config) *Transport {
	t := &Transport{config: config, pinnedLimit: cmp.Or(config.MaxPinned, defaultPinned), kernelCalls: make(chan struct{}, maxKernelCalls)}
	t.memlock, t.lockLimited = mem.MemlockLimit()
	if t.lockLimited { // the last quarter is left for queues, and for the extents of large messages
		t.pinnedLimit = int(min(uint64(t.pinnedLimit), t.memlock/4*3))
	}
	t.pinned = mem.NewBudget(t.pinnedLimit)
	return t
}

func (t *Transport) driverFor(kind wire.Transport) driver.Driver {
	switch {
	case kind != wire.RDMA:
		return soft.Driver{Options: soft.Options{NoListen: kind == wire.TCP, Faults: t.config.Hooks.Faults}}
	case t.config.Hooks.RDMA != nil:
		return t.config.Hooks.RDMA
	}
	return ibverbs.Driver{}
}

// inKernel makes a call that may block in the driver.
func (t *Transport) inKernel(call func() error) error {
	t.kernelCalls <- struct{}{}
	defer func() { <-t.kernelCalls }()
	return call()
}

// FreeIdle unmaps all memory that is idle now. A pool by itself makes room only at its own expense.
func (t *Transport) FreeIdle() {
	for _, s := range t.shards {
		s.tidy(true)
		s.tidy(true) // a chunk goes when it has been idle from one call to the next
	}
}

// Wait returns once every link has been torn down.
func (t *Transport) Wait() { t.links.Wait() }
