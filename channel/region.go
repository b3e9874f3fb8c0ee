package channel

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/session"
)

// Alloc returns a buffer of n bytes for any of the endpoint's connections, as when there is none yet. It is
// pinned when a NIC first needs it. Conn.Alloc is quicker, and only its buffers can be lent on SHM.
func (ep *Endpoint) Alloc(n int) (buffer.Buffer, error) {
	block, err := ep.allocBlock(n)
	if err != nil {
		return buffer.Buffer{}, fmt.Errorf("alloc: %w", err)
	}
	return buffer.Buffer(block.Buffer(block.Bytes(), nil)), nil
}

func (ep *Endpoint) allocBlock(n int) (*mem.Block, error) {
	if err := session.CheckSize(n); err != nil {
		return nil, err
	}
	if err := ep.enter(); err != nil {
		return nil, err
	}
	defer ep.calls.Done()
	shard, err := ep.shards[0].openTCP() // whose memory belongs to no peer and no device
	if err != nil {
		return nil, err
	}
	return shard.Memory.Alloc(n)
}

// Register makes the caller's own memory, such as a mapped file, a source of buffers that can be
// sent, granted and read into on any of the endpoint's connections. A mapping must stay until the
// region's Close has succeeded, and is never unmapped here. Part of the Go heap is kept alive.
//
// It is pinned on each RDMA device once, beside Config.MaxPinned: now on those in use, and on others
// when they first need it. If the memlock limit does not allow that, it is pinned piece by piece,
// or copied. Memory that the kernel will not pin for writing, such as a shared mapping of a file on disk,
// is copied too, and on RDMA can be granted only for reading.
func (ep *Endpoint) Register(memory []byte) (*buffer.Region, error) {
	return ep.register(memory, driver.AccessLocalWrite)
}

// RegisterReadOnly is Register for memory that must not, or cannot, be written. It can be sent,
// written from, and granted for reading.
func (ep *Endpoint) RegisterReadOnly(memory []byte) (*buffer.Region, error) {
	return ep.register(memory, 0)
}

func (ep *Endpoint) register(memory []byte, access driver.Access) (*buffer.Region, error) {
	region, err := mem.NewRegion(memory, access)
	if err == nil {
		err = ep.enter()
	}
	if err != nil {
		return nil, fmt.Errorf("register: %w", err)
	}
	defer ep.calls.Done()
	for _, s := range ep.shards {
		err = errors.Join(err, s.rc.Register(region))
	}
	if err != nil {
		return nil, errors.Join(err, region.Close())
	}
	return (*buffer.Region)(region), nil
}
