package rc

import (
	"errors"
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A PrivateDomain opens memory to one peer where a memory window cannot. Any queue pair of a protection
// domain can use the key of a region in it, so this domain has only one. That queue pair posts nothing: it
// serves the operations of a Link at the peer. The methods make system calls, and need no lock.
type PrivateDomain struct {
	link *Link // whose path it takes
	pd   driver.PD
	qp   driver.QP // nil until Connect

	mu      sync.Mutex // held while a region is deregistered
	regions map[*Region]struct{}
}

// NewPrivateDomain must return before the link's handler returns from Ended.
func (l *Link) NewPrivateDomain() (*PrivateDomain, error) {
	pd, err := l.context.allocPD()
	if err != nil {
		return nil, err
	}
	l.context.users.Add(1)
	return &PrivateDomain{link: l, pd: pd, regions: map[*Region]struct{}{}}, nil
}

// Connect makes the queue pair, joins it to the peer's, and describes it. It is called once.
func (d *PrivateDomain) Connect(theirs *wire.Attach) (_ *wire.Attach, err error) {
	cq := d.link.context.queue.CQ()
	d.qp, err = d.pd.CreateQP(driver.QPConfig{
		Type: driver.RC, SendCQ: cq, RecvCQ: cq, Caps: driver.QPCaps{SendDepth: 1, RecvDepth: 1, SendSGE: 1, RecvSGE: 1},
	})
	if err != nil {
		d.qp = nil
		return nil, fmt.Errorf("create queue pair: %w", err)
	}
	attr, err := d.link.attributes(theirs)
	if err != nil {
		return nil, err
	}
	for state := driver.StateInit; state <= driver.StateRTS; state++ {
		if err := driver.Advance(d.qp, driver.RC, state, attr); err != nil {
			return nil, err
		}
	}
	ours := d.link.attach
	ours.QP, ours.Receives = d.qp.Num(), 0
	return &ours, nil
}

// A Region is memory that is open in a private domain. It implements transport.Pin.
type Region struct {
	domain *PrivateDomain
	pinned *mem.Pinned
	block  *mem.Block // with a reference of its own
	key    uint32
}

// Open registers view, or for a partial use the start of it, with the peer's rights.
func (d *PrivateDomain) Open(view mem.View, use transport.Use) (*Region, error) {
	m, access := d.link.context.memory, use.Rights
	if access != driver.AccessRemoteRead {
		access |= driver.AccessLocalWrite
	} else if m.strict != m.domain {
		access |= driver.AccessRelaxedOrdering
	}
	pinned, err := m.registerAlone(d.pd, view.Data, access, use.Partial)
	if err != nil && access&driver.AccessLocalWrite != 0 {
		return nil, explainUnpinnable(err)
	} else if err != nil {
		return nil, err
	}
	view.Block.Ref(1)
	r := &Region{d, pinned, view.Block, pinned.MR.RKey()}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.regions[r] = struct{}{}
	return r, nil
}

// Key is what the peer reaches the region with.
func (r *Region) Key() uint32 { return r.key }

// Len implements transport.Pin.
func (r *Region) Len() int { return r.pinned.Len() }

// Close is Revoke in the background, for a region whose key the peer was never given.
func (r *Region) Close() { r.domain.link.context.memory.closer.add(closerFunc(r.Revoke)) }

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

// Revoke returns nil once the peer cannot reach the region. If the device will not let go of it, the memory
// stays held. It is safe to call twice.
func (r *Region) Revoke() error {
	d := r.domain
	d.mu.Lock()
	defer d.mu.Unlock()
	return r.revoke()
}

func (r *Region) revoke() error {
	if _, open := r.domain.regions[r]; !open {
		return nil
	}
	if err := r.pinned.Close(); err != nil {
		return fmt.Errorf("deregister %d bytes: %w", r.Len(), err)
	}
	delete(r.domain.regions, r)
	r.block.Unref()
	return nil
}

// Close destroys the queue pair, and then revokes every region. It reports whether the peer is shut out.
func (d *PrivateDomain) Close() (fenced bool) {
	c := d.link.context
	defer c.release()
	t := c.shard.owner
	t.config.Report(t.inKernel(func() (err error) {
		if d.qp != nil {
			err = d.qp.Close()
		}
		fenced = err == nil
		d.mu.Lock()
		defer d.mu.Unlock()
		for r := range d.regions {
			err = errors.Join(err, r.revoke())
		}
		return errors.Join(err, d.pd.Close())
	}))
	return fenced
}
