//go:build linux

package shm

import (
	"encoding/binary"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// An inflow takes the records of a peer's ring to their links. The poll lock guards it.
type inflow struct {
	ring     ringReader
	borrower *mem.Borrower // may be nil
	parser   *packet.Parser
	links    map[uint32]*Link
	recent   *Link // the last one looked up
	ended    error // why the ring is no longer read
}

func (in *inflow) add(l *Link) error {
	switch {
	case in.ended != nil:
		return in.ended
	case in.links[l.id] != nil:
		return wire.Violation(fmt.Sprintf("it opened connection %d twice", l.id))
	}
	in.links[l.id] = l
	return nil
}

func (in *inflow) remove(l *Link) {
	if in.links[l.id] == l {
		delete(in.links, l.id)
	}
	in.recent = nil
}

// end stops reading for good, and ends every link.
func (in *inflow) end(sign transport.Certainty, cause error) {
	if in.ended == nil {
		in.ended = cause
	}
	for _, l := range in.links {
		l.Abort(sign, cause)
	}
}

// read handles up to so many records, or so many bytes of them, and returns how many it found.
func (in *inflow) read(records int, bytes uint32) (n int, err error) {
	for start := in.ring.position; n < records && in.ring.position-start < bytes && in.ended == nil; n++ {
		kind, record, err := in.ring.next()
		if kind == 0 {
			return n, err
		}
		if kind != fillerRecord {
			if err := in.route(kind, record); err != nil {
				return n, err
			}
		}
		in.ring.release(false)
	}
	return n, nil
}

// route drops the record of a link that has ended here, and returns its loan.
func (in *inflow) route(kind recordType, record []byte) error {
	if len(record) < idSize {
		return wire.Violation("its record in shared memory names no connection")
	}
	if id := binary.LittleEndian.Uint32(record); in.recent == nil || in.recent.id != id {
		in.recent = in.links[id]
	}
	l, record := in.recent, record[idSize:]
	if kind == bytesRecord {
		if l != nil && in.parser.Feed(&l.Link, record) > 0 {
			in.parser.Fail(&l.Link, wire.Violation("its record in shared memory ends within a head"))
		}
		return nil
	}
	block, err := in.borrow(record)
	switch {
	case err != nil:
	case l == nil:
		block.Unref()
	default:
		in.parser.FeedLoan(&l.Link, record[loanSize:], block)
	}
	return err
}

func (in *inflow) borrow(record []byte) (*mem.Block, error) {
	if in.borrower == nil || len(record) < loanSize {
		return nil, wire.Violation("it lent memory that it does not share")
	}
	loan := binary.LittleEndian.Uint64(record)
	offset, n := loan&(1<<32-1), loan>>32
	if n < minLoan || offset+n > arenaSpan || n >= wire.AlignedFrom && offset%wire.AlignedFrom != 0 {
		return nil, wire.Violation(fmt.Sprintf("it lent %d bytes at offset %d", n, offset))
	}
	return in.borrower.Borrow(int(offset), int(n)), nil
}
