package channel

import (
	"context"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/session"
)

// An Op is a one-sided operation on granted memory, for Post. The peer's application takes no part.
//
// An operation keeps its local buffer's memory from being reused until the device is done with it,
// and the buffer stays the caller's. Operations and messages reach the peer in the order posted, so
// a message sent after a write is seen after its data. A read or an atomic operation may see the
// effect of a later write, unless its future was awaited first.
type Op struct{ op session.Op }

// ReadOp fills local from the start of remote.
func ReadOp(local buffer.Buffer, remote Remote) Op {
	return Op{session.Op{Op: driver.OpRead, Local: mem.Buffer(local), Remote: remote.part}}
}

// WriteOp copies local to the start of remote.
func WriteOp(local buffer.Buffer, remote Remote) Op {
	return Op{session.Op{Op: driver.OpWrite, Local: mem.Buffer(local), Remote: remote.part}}
}

// FetchAddOp adds delta to the aligned 8-byte integer at the start of remote. The completion's
// Value is what was there. It is atomic among the operations of one device, and not against the
// peer's processor.
func FetchAddOp(remote Remote, delta uint64) Op {
	return Op{session.Op{Op: driver.OpFetchAdd, Remote: remote.part, Operand: delta}}
}

// CompareSwapOp is like FetchAddOp, but stores swap if it finds compare.
func CompareSwapOp(remote Remote, compare, swap uint64) Op {
	return Op{session.Op{Op: driver.OpCompareSwap, Remote: remote.part, Operand: compare, Swap: swap}}
}

// ReadRemote posts a ReadOp.
func (c *Conn) ReadRemote(ctx context.Context, local buffer.Buffer, remote Remote) (cq.Future, error) {
	return c.postOne(ctx, ReadOp(local, remote))
}

// WriteRemote posts a WriteOp.
func (c *Conn) WriteRemote(ctx context.Context, local buffer.Buffer, remote Remote) (cq.Future, error) {
	return c.postOne(ctx, WriteOp(local, remote))
}

// FetchAdd posts a FetchAddOp.
func (c *Conn) FetchAdd(ctx context.Context, remote Remote, delta uint64) (cq.Future, error) {
	return c.postOne(ctx, FetchAddOp(remote, delta))
}

// CompareSwap posts a CompareSwapOp.
func (c *Conn) CompareSwap(ctx context.Context, remote Remote, compare, swap uint64) (cq.Future, error) {
	return c.postOne(ctx, CompareSwapOp(remote, compare, swap))
}

func (c *Conn) postOne(ctx context.Context, op Op) (cq.Future, error) {
	var future [1]cq.Future
	_, err := c.Post(ctx, future[:0], op)
	return future[0], err
}

// Post posts operations in order, with one doorbell if the send queue has room and otherwise as it
// gets some, and appends a future for each to futures. It stops at the first that it must refuse,
// such as one outside its grant; the connection stays usable, and those before it go ahead.
func (c *Conn) Post(ctx context.Context, futures []cq.Future, ops ...Op) ([]cq.Future, error) {
	before := len(futures)
	futures, err := c.session.Remote.Post(ctx, futures, len(ops), func(i int) session.Op { return ops[i].op })
	if err != nil {
		err = c.opError(ops[len(futures)-before].op.Op.String(), err)
	}
	return futures, err
}
