package channel

import (
	"bytes"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	// recentConns is how far back an id may lie to be taken for an earlier connection's, on a
	// device that keeps a destroyed queue pair's completions and reuses its number.
	recentConns = 1 << 20
	// slotShare is how many receive slots a connection's unread messages may hold, before those
	// that fill little of one are copied out.
	slotShare = 64
	// backlogBlock is the size of a block that several packs share.
	backlogBlock = 2 << 10
)

// receive handles a frame that arrived in s. The slot is reposted afterwards, so a message has to
// take its memory or be copied.
func (c *Conn) receive(s *slot, data []byte) {
	var f wire.Frame
	err := f.Parse(data)
	if c.life.deaf || len(data) >= wire.TrailerSize && c.id-f.Conn-1 < recentConns {
		return
	}
	if err == nil {
		err = c.checkTrailer(&f.Trailer)
	}
	if err == nil {
		err = c.handleFrame(&f, s)
	}
	if err != nil {
		c.violated(err)
	}
}

func (c *Conn) checkTrailer(t *wire.Trailer) error {
	if t.Conn != c.id || t.Sequence != c.nextFrame || c.probed == (t.Kind == wire.KindProbe) {
		return wire.Violation(fmt.Sprintf("frame %d of kind %d for connection %d, where frame %d for connection %d was due",
			t.Sequence, t.Kind, t.Conn, c.nextFrame, c.id))
	}
	c.nextFrame++
	c.silentTicks = 0
	moved, err := c.sendCredit.Return(t.Consumed)
	if moved {
		c.wakeSenders()
	}
	if t.Flags&wire.FlagStarved != 0 && c.windowLimits(t.Kind) {
		c.growWindow()
	}
	return err
}

// windowLimits reports whether the window, and not our reader, held up the sender of a frame.
func (c *Conn) windowLimits(kind wire.Kind) bool {
	large := kind == wire.KindAnnounce
	if c.card.transport == SHM { // it has no latency to cover, and more buffers in flight fall out of the cache
		return large && c.inbox.size == 0
	}
	if c.inbox.size == 0 {
		return true
	}
	first := c.inbox.at(0).large
	return large && first != nil && !first.lazy // it is still on its way
}

// growWindow is for a sender that had to wait although our reader keeps up.
func (c *Conn) growWindow() {
	more := int64(c.recvCredit.Window())
	if !c.ep.settings.growWindows || more >= grownWindow {
		return
	}
	if c.ep.windowGrowth.Add(-more) < 0 {
		c.ep.windowGrowth.Add(more)
		return
	}
	c.recvCredit.Grow(int(more))
	c.enqueueCredit()
}

func (c *Conn) handleFrame(f *wire.Frame, s *slot) error {
	switch f.Kind {
	case wire.KindPack:
		return c.receivePack(f.Payload)
	case wire.KindData:
		return c.receiveData(f, s)
	case wire.KindCredit:
		c.wakeSenders()
		return c.sendCredit.Resize(f.Length)
	case wire.KindProbe:
		if !bytes.HasPrefix(f.Payload, c.nonce[:]) {
			return wire.Violation("its probe has the wrong nonce")
		}
		c.probed = true
		c.progress.Broadcast()
		return nil
	case wire.KindFin:
		return c.receiveFin(f.Flags&wire.FlagClosing != 0)
	case wire.KindFinAck:
		return c.receiveFinAck()
	}
	if c.isStream {
		return wire.Violation(fmt.Sprintf("frame of kind %d on a stream", f.Kind))
	}
	if f.Kind >= wire.KindGrant {
		return c.handleGrantFrame(f)
	}
	return c.handleLargeFrame(f)
}

// admit checks a message against the rules, and charges it.
func (c *Conn) admit(charge uint32, size int) error {
	if c.life.peerFinished || size > c.ep.settings.MaxMessageSize {
		return c.inadmissible(size)
	}
	c.sendq.burst = 0
	return c.recvCredit.Admit(charge)
}

func (c *Conn) inadmissible(size int) error {
	if c.life.peerFinished {
		return wire.Violation("it sent a message after its last")
	}
	return wire.Violation(fmt.Sprintf("it sent %d bytes, over the limit of %d", size, c.ep.settings.MaxMessageSize))
}

// receivePack copies tiny messages out, all at once, since each would otherwise hold a whole slot.
func (c *Conn) receivePack(pack []byte) error {
	count := 1
	for rest := pack; ; count++ {
		header, payload, next, ok := wire.NextRecord(rest)
		if !ok {
			return wire.Violation("malformed pack of messages")
		}
		if err := c.admit(wire.Charge(len(header), len(payload)), len(payload)); err != nil {
			return err
		}
		if rest = next; len(rest) == 0 {
			break
		}
	}
	if c.life.closing {
		return nil
	}
	size := len(pack)
	if c.inbox.size > 0 { // the reader has been told, and is behind, so more are likely to follow
		last := c.inbox.at(c.inbox.size - 1)
		if cap(last.rest)-len(last.rest) >= size {
			last.block.Ref(count)
			last.rest = append(last.rest, pack...)
			return nil
		}
		if len(last.rest) > 0 {
			size = max(size, backlogBlock)
		}
	}
	block, err := c.card.shard.plain.TryGet(size)
	if err != nil {
		return err
	}
	if count > 1 {
		block.Ref(count - 1)
	}
	a := c.inbox.push()
	a.block, a.rest = block, append(block.Bytes()[:0], pack...)
	a.advance()
	c.wakeReaders()
	return nil
}

// deservesSlot keeps a slow reader's short messages from tying up the pinned pool.
func (c *Conn) deservesSlot(size int) bool {
	return size >= slotSize/4 || c.inbox.slots < slotShare/16 ||
		c.inbox.slots < slotShare && c.card.pinned.Stats().InUse < c.card.limit/2
}

func (c *Conn) receiveData(f *wire.Frame, s *slot) error {
	size, total := len(f.Payload), len(f.Payload)+len(f.Header)
	charge := wire.Charge(len(f.Header), size)
	if err := c.admit(charge, size); err != nil || c.life.closing {
		return err
	}
	block := s.block
	keepsSlot := c.deservesSlot(size) && s.fill(c.card) == nil
	if !keepsSlot {
		var err error
		if block, err = c.card.shard.plain.TryGet(total); err != nil {
			return err
		}
		copy(block.Bytes(), f.Payload[:total])
		c.stats.BytesCopied += uint64(size)
	} else {
		c.inbox.slots++
	}
	data := block.Bytes()
	*c.inbox.push() = arrival{block: block, payload: data[:size], header: data[size:total], charge: charge, slot: keepsSlot}
	c.wakeReaders()
	return nil
}
