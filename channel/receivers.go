package channel

import (
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	// slotSize is the longest frame, in whole pages.
	slotSize = (wire.MaxFrame + 4095) &^ 4095
	// A card starts with baseSlots, if its budget allows, and adds one for each connection, since
	// each can hold one with a message that is half received.
	baseSlots = 64
	maxSlots  = 511
	minSlots  = 2
)

// receivers is a card's shared receive queue. A slot is always reposted, with new memory if its
// own was handed to the user, so a slow reader cannot make the queue run dry.
type receivers struct {
	card     *card
	capacity int
	growing  sync.Mutex

	// Guarded by the queue's lock.
	srq   driver.SRQ
	slots []*slot
	empty []driver.RecvWR // of the slots that wait to be reposted
}

type slot struct {
	block *mem.Block
	sge   [1]driver.SGE
}

func (r *receivers) open(cqEntries int) error {
	c := r.card
	share := c.limit / slotSize / c.shard.ep.settings.Reactors / 2
	r.capacity = min(maxSlots, c.attr.MaxSRQDepth, cqEntries, max(share, minSlots))
	srq, err := c.domain.PD().CreateSRQ(driver.SRQConfig{Depth: r.capacity, MaxSGE: 1})
	if err != nil {
		return fmt.Errorf("create shared receive queue: %w", err)
	}
	c.queue.Lock()
	r.srq = srq
	c.queue.Unlock()
	return r.grow()
}

// grow adds the slots that the number of connections calls for. It is an error only to end up
// with too few to work at all.
func (r *receivers) grow() error {
	r.growing.Lock()
	defer r.growing.Unlock()
	queue := r.card.queue
	for {
		queue.Lock()
		have, conns := len(r.slots), len(r.card.conns)
		queue.Unlock()
		if have >= min(r.capacity, max(minSlots, min(baseSlots, r.capacity/2))+conns) {
			return r.card.failure()
		}
		s := &slot{}
		if err := s.fill(r.card); err != nil && have < minSlots {
			return fmt.Errorf("receive slots: %w", err)
		} else if err != nil {
			return r.card.failure()
		}
		queue.Lock()
		r.slots = append(r.slots, s)
		r.empty = append(r.empty, driver.RecvWR{ID: requestID(driver.OpRecv, 0, uint32(have)), SGEs: s.sge[:]})
		r.repost(true)
		queue.Unlock()
	}
}

// fill gives the slot new memory. If there is none, the slot keeps what it has.
func (s *slot) fill(c *card) error {
	block, err := c.pinned.TryGet(slotSize)
	if err != nil {
		return err
	}
	sge, err := mem.View{Block: block, Data: block.Bytes()}.SGE(c.domain)
	if err != nil {
		block.Unref()
		return err
	}
	s.block, s.sge[0] = block, sge
	return nil
}

// complete handles a receive for conn, which is locked, or nil if it is gone.
func (r *receivers) complete(conn *Conn, wc *driver.WC) {
	s := r.slots[uint32(wc.ID)]
	switch {
	case conn == nil:
	case wc.Status != driver.StatusSuccess:
		_ = conn.requestFailed(wc) // no future waits for a receive
	case wc.Op != driver.WCRecv || wc.Flags&driver.WCHasInvalidated != 0:
		conn.violated(wire.Violation("it used an operation that the protocol does not"))
	default:
		conn.receive(s, s.block.Bytes()[:wc.Length])
	}
	r.empty = append(r.empty, driver.RecvWR{ID: wc.ID, SGEs: s.sge[:]})
}

// repost posts the empty slots once they are worth a call, or if the poller has nothing better to do.
func (r *receivers) repost(idle bool) {
	if len(r.empty) == 0 || !idle && len(r.empty) < len(r.slots)/8 || r.srq == nil {
		return
	}
	if _, err := r.srq.PostRecv(r.empty); err != nil {
		r.card.Fail(fmt.Errorf("device %s: post receives: %w", r.card.name, err))
	}
	r.empty = r.empty[:0]
}

// close is called when no queue pair is left.
func (r *receivers) close() error {
	r.card.queue.Lock()
	defer r.card.queue.Unlock()
	if r.srq == nil {
		return nil
	}
	if err := r.srq.Close(); err != nil {
		return fmt.Errorf("destroy shared receive queue: %w", err)
	}
	for _, s := range r.slots {
		s.block.Unref()
	}
	r.srq, r.empty = nil, nil
	return nil
}
