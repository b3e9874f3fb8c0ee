package proto

import (
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// A Transfer reads or writes a block list, a slice at a time.
//
//	posting --the last slice, or Stop--> draining --the last completion--> Ended is called
type Transfer struct {
	Op driver.Op
	// Local is what the blocks' local offsets count from. The transfer takes its reference.
	Local mem.View
	// The remote offsets count from Offset within Grant.
	Grant  uint32
	Offset int
	// Ended is called under the send lock, once no slice is in flight and Local has been released.
	Ended func(bytes int, err error)

	id        uint32
	list      *BlockList
	rest      []transport.Block // that no slice covers yet
	started   int               // bytes of the first of those that one does
	bytes     int
	turn      int  // slices posted since its turn began
	inFlight  int  // slices
	piecemeal bool // Local is not registered whole, so each block is pinned by itself
	err       error
}

// Transfers shares a link among block lists, which take turns. A turn fills the link once: with shorter ones,
// two equal lists would end together, and leave the link idle until the next is posted. Its methods need the
// send lock.
type Transfers struct {
	peer     *Peer
	grants   *Grants
	byID     map[uint32]*Transfer
	turns    []*Transfer // that have blocks left
	inFlight int         // slices
	lastID   uint32
}

// Init is called before any other method.
func (s *Transfers) Init(peer *Peer, grants *Grants) { s.peer, s.grants = peer, grants }

// Start begins a transfer of a list that has been checked.
func (s *Transfers) Start(t *Transfer, list *BlockList) {
	if s.byID == nil {
		s.byID = map[uint32]*Transfer{}
	}
	for t.id == 0 || s.byID[t.id] != nil {
		s.lastID++
		t.id = s.lastID
	}
	s.byID[t.id] = t
	list.users.Add(1)
	t.list, t.rest, t.bytes = list, list.blocks, list.bytes
	if len(t.rest) == 0 {
		s.endIfDrained(t)
		return
	}
	s.turns = append(s.turns, t)
	s.post()
}

// Stop posts no more of a transfer, which then fails with cause. It does nothing to one that has ended.
func (s *Transfers) Stop(t *Transfer, cause error) {
	if s.byID[t.id] != t {
		return
	}
	if t.err == nil {
		t.err = cause
	}
	t.rest = nil
	s.turns = slices.DeleteFunc(s.turns, func(other *Transfer) bool { return other == t })
	s.endIfDrained(t)
}

// StopAll is called once Closing has a UseErr.
func (s *Transfers) StopAll() {
	s.turns = nil
	for _, t := range s.byID {
		s.Stop(t, s.peer.Closing.UseErr)
	}
}

// Moved is called when a slice has ended.
func (s *Transfers) Moved(id uint32, err error) {
	t := s.byID[id]
	t.inFlight--
	s.inFlight--
	if err != nil {
		s.Stop(t, err)
	} else {
		s.endIfDrained(t)
	}
	s.post()
}

func (s *Transfers) endIfDrained(t *Transfer) {
	if t.inFlight > 0 || len(t.rest) > 0 {
		return
	}
	delete(s.byID, t.id)
	t.list.users.Add(-1)
	t.Local.Block.Unref()
	t.Ended(t.bytes, t.err)
}

// post fills the link.
func (s *Transfers) post() {
	slicing := s.peer.Remote.Slicing()
	for len(s.turns) > 0 && s.inFlight < slicing.InFlight {
		t := s.turns[0]
		op, err := s.nextSlice(t, slicing)
		if err != nil {
			s.Stop(t, err)
			continue
		}
		op.Local.Block.Ref(1)
		if !s.peer.Remote.Post(op, nil) {
			op.Local.Block.Unref()
			if t.piecemeal = true; op.Blocks != nil {
				continue
			}
			s.pinAndPost(t, op)
		}
		t.advance(&op)
		t.inFlight++
		s.inFlight++
		if t.turn++; len(t.rest) == 0 {
			s.turns = slices.Delete(s.turns, 0, 1)
		} else if t.turn >= slicing.InFlight {
			s.turns, t.turn = append(slices.Delete(s.turns, 0, 1), t), 0
		}
	}
}

// nextSlice is a run of short blocks, or else part of one block. A Revoke ends the transfer here.
func (s *Transfers) nextSlice(t *Transfer, slicing transport.Slicing) (transport.Operation, error) {
	held, err := s.grants.Held(t.Grant)
	if err != nil {
		return transport.Operation{}, err
	}
	op := transport.Operation{Op: t.Op, Local: t.Local, Addr: held.Addr + uint64(t.Offset), Key: held.Key, Route: held.Route, Transfer: t.id}
	n, room := 0, slicing.Bytes
	if t.started == 0 && !t.piecemeal {
		for ; n < min(len(t.rest), slicing.Blocks) && t.rest[n].Len <= room; n++ {
			room -= t.rest[n].Len
		}
	}
	if n > 1 {
		op.Blocks = t.rest[:n]
		return op, nil
	}
	b := t.rest[0]
	op.Local.Data = t.Local.Data[b.Local+t.started:][:min(b.Len-t.started, slicing.Bytes)]
	op.Addr += uint64(b.Remote + t.started)
	return op, nil
}

func (t *Transfer) advance(op *transport.Operation) {
	if op.Blocks != nil {
		t.rest = t.rest[len(op.Blocks):]
	} else if t.started += len(op.Local.Data); t.started == t.rest[0].Len {
		t.rest, t.started = t.rest[1:], 0
	}
}

// pinAndPost is for a slice that the caller counts as in flight from now on.
func (s *Transfers) pinAndPost(t *Transfer, op transport.Operation) {
	s.peer.Pinner.PinLater(op.Local, transport.Use{}, func(pin transport.Pin, err error) (used bool) {
		if err == nil {
			_, err = s.grants.Held(t.Grant)
		}
		if err != nil || t.err != nil {
			s.Moved(t.id, err)
			return false
		}
		op.Local.Block.Ref(1)
		return s.peer.Remote.Post(op, pin)
	})
}
