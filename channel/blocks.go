package channel

import (
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/session"
)

// A BlockList is many scattered ranges, for ReadBlocks or WriteBlocks. It holds offsets only, so one list
// serves any number of transfers, at once and on any connections. The zero value is empty.
//
// A mistake in building a list is reported by the transfer that is given it. Changing a list does not
// affect the transfers that have started. It must not be changed during a call that uses it, nor copied.
type BlockList struct{ list proto.BlockList }

// Pages places the ranges of one end of a transfer: page i starts at Offset + Indices[i]*Stride.
type Pages struct {
	Offset int
	// Stride is the size of a page, if it is 0.
	Stride  int
	Indices []int
}

// Add appends a block of n bytes, at an offset into the local buffer and one into the remote range.
func (l *BlockList) Add(local, remote, n int) { l.list.Add(local, remote, n) }

// AddPages appends a block of size bytes for each pair of indices. Both ends need as many.
func (l *BlockList) AddPages(size int, local, remote Pages) {
	l.list.AddPages(size, proto.Pages(local), proto.Pages(remote))
}

// Len counts the blocks.
func (l *BlockList) Len() int { return l.list.Len() }

// Reset empties the list, and keeps its memory for the next blocks.
func (l *BlockList) Reset() { l.list.Reset() }

// A Transfer is a block list on its way. Its future must be consumed like any other, and resolves only
// when no further byte of the transfer can land. The completion's Length is the bytes of all blocks. After
// an error, any of the blocks may have moved, whole or in part.
//
// If the whole connection fails, bytes of a write may still be in the network. The peer's memory is safe from
// them once its Revoke has returned, or its own end of the connection is done.
type Transfer struct {
	cq.Future
	conn     *Conn
	transfer *session.Transfer
}

// ReadBlocks fills the list's blocks of local from those of remote, over every rail of the connection. It
// returns at once. A list with a mistake, or with a block outside local or remote, is refused whole.
//
// The blocks move in no order, among themselves or beside the connection's messages and operations. If
// notice is not nil, a copy of it is sent as a message once they all have, and the future resolves when Send
// would have returned. Local stays the caller's. If the grant is revoked meanwhile, the transfer stops with
// ErrRevoked.
func (c *Conn) ReadBlocks(ctx context.Context, local buffer.Buffer, remote Remote, list *BlockList, notice []byte) (Transfer, error) {
	return c.transfer(ctx, driver.OpRead, local, remote, list, notice)
}

// WriteBlocks is ReadBlocks in the other direction. The peer gets the notice after all the data.
func (c *Conn) WriteBlocks(ctx context.Context, local buffer.Buffer, remote Remote, list *BlockList, notice []byte) (Transfer, error) {
	return c.transfer(ctx, driver.OpWrite, local, remote, list, notice)
}

func (c *Conn) transfer(ctx context.Context, op driver.Op, local buffer.Buffer, remote Remote, list *BlockList, notice []byte) (Transfer, error) {
	if list == nil {
		list = new(BlockList)
	}
	t, err := c.session.Remote.Transfer(ctx, session.Op{Op: op, Local: mem.Buffer(local), Remote: remote.part}, &list.list, notice)
	if err != nil {
		return Transfer{}, c.opError(session.TransferName(op), err)
	}
	return Transfer{cq.Future(t.Future), c, t}, nil
}

// Finish waits for the transfer, and consumes its future. If ctx ends first it cancels the transfer, so
// whatever it returns, the transfer has ended.
//
// So with a peer that does not answer, it returns up to Config.Linger after ctx has ended. For a shorter
// bound, call Await and then Cancel.
func (t Transfer) Finish(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { _ = t.Cancel(context.Background()) })() // the connection reports being cut off
	_, err := t.Wait(context.Background())
	if errors.Is(err, context.Canceled) && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

// Cancel stops the transfer, and returns when no further byte of it can land. The future then has the error
// context.Canceled, unless the transfer had already ended. Cancel does not consume it.
//
// Cancel waits only for the few slices that are in flight. If ctx ends first, or Config.Linger passes, it cuts
// the connection off, which is the only error.
func (t Transfer) Cancel(ctx context.Context) error {
	return t.conn.opError("cancel", t.transfer.Cancel(ctx))
}
