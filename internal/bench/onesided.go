package bench

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/cq"
)

// Bounds on the one-sided operations in flight on a connection.
const (
	maxInFlight   = 32
	inFlightBytes = 2 << 20
)

// readNumber is what a target's first block holds, at both ends, for its peer to read. Further
// blocks hold the numbers that follow.
const readNumber sequence = 0x7665726265

// A targetLink is a server that grants one buffer of some blocks, and takes no part in the operations on it.
type targetLink struct {
	*messageLink
	memory buffer.Buffer
}

func newTargetLink(ctx context.Context, l *messageLink, blocks int) (link, error) {
	memory, err := l.Alloc(ctx, blocks*l.job.Size)
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	t := targetLink{l, memory}
	touch(memory.Bytes())
	number := readNumber
	for block := range slices.Chunk(memory.Bytes(), l.job.Size) {
		number.stamp(block, false)
	}
	grant, err := l.Grant(ctx, memory, channel.AllowRead|channel.AllowWrite)
	if err == nil {
		err = l.SendBytes(ctx, grant.Token())
	}
	if err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

// answer waits for the number of the client's last operation, and finds it there if that was a write.
func (l targetLink) answer(ctx context.Context) error {
	m, err := l.Recv(ctx)
	if err != nil {
		return err
	}
	defer m.Release()
	if m.Len() != stampSize {
		return fmt.Errorf("the end of a pass has %d bytes, not %d", m.Len(), stampSize)
	}
	if l.job.Work == Write && !l.job.Hollow {
		if _, err := new(sequence(binary.LittleEndian.Uint64(m.Bytes()))).check(l.memory.Bytes(), l.job.Size); err != nil {
			return err
		}
	}
	return l.send(ctx, stampSize, true)
}

func (l targetLink) Close() error {
	defer l.memory.Release()
	return l.messageLink.Close()
}

// A oneSidedLink is a client that keeps reads or writes in flight, each with a buffer of its own.
type oneSidedLink struct {
	*messageLink
	remote  channel.Remote
	buffers []buffer.Buffer
	futures []cq.Future
}

func newOneSidedLink(ctx context.Context, conn *messageLink) (link, error) {
	l := &oneSidedLink{messageLink: conn, futures: make([]cq.Future, min(max(inFlightBytes/conn.job.Size, 2), maxInFlight))}
	if err := l.prepare(ctx); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// openTarget opens the grant that a targetLink begins with.
func (l *messageLink) openTarget(ctx context.Context) (channel.Remote, error) {
	token, err := l.Recv(ctx)
	if err != nil {
		return channel.Remote{}, err
	}
	defer token.Release()
	return l.OpenGrant(ctx, token.Bytes())
}

func (l *oneSidedLink) prepare(ctx context.Context) (err error) {
	if l.remote, err = l.openTarget(ctx); err != nil {
		return err
	}
	for range l.futures {
		b, err := l.Alloc(ctx, l.job.Size)
		if err != nil {
			return err
		}
		touch(b.Bytes())
		l.buffers = append(l.buffers, b)
	}
	return nil
}

func (l *oneSidedLink) drive(ctx context.Context, p *pass) error {
	for last := false; !last; {
		slot := int(l.sent % sequence(len(l.futures)))
		err := l.finish(ctx, slot, readNumber)
		if err != nil {
			return err
		}
		last = p.next()
		l.sent.stamp(l.buffers[slot].Bytes(), false) // which a read must replace
		if l.job.Work == Read {
			l.futures[slot], err = l.ReadRemote(ctx, l.buffers[slot], l.remote)
		} else {
			l.futures[slot], err = l.WriteRemote(ctx, l.buffers[slot], l.remote)
		}
		if err != nil {
			return err
		}
	}
	for slot := range l.futures {
		if err := l.finish(ctx, slot, readNumber); err != nil {
			return err
		}
	}
	return l.endPass(ctx)
}

// endPass tells the target the number of the last operation, and waits for its receipt.
func (l *messageLink) endPass(ctx context.Context) error {
	if err := l.SendBytes(ctx, binary.LittleEndian.AppendUint64(nil, uint64(l.sent-1))); err != nil {
		return err
	}
	return l.awaitReceipt(ctx)
}

// finish waits for the operation in a slot, if there is one. A read must have brought that number.
func (l *oneSidedLink) finish(ctx context.Context, slot int, number sequence) error {
	if l.futures[slot].IsZero() {
		return nil
	}
	err := consume(ctx, &l.futures[slot])
	if err == nil && l.job.Work != Write && !l.job.Hollow {
		_, err = number.check(l.buffers[slot].Bytes(), l.job.Size)
	}
	return err
}

// consume waits for a future and zeroes it. If ctx ends first, it stays for Close to discard.
func consume(ctx context.Context, future *cq.Future) error {
	_, err := future.Wait(ctx)
	if err == nil || !errors.Is(err, ctx.Err()) {
		*future = cq.Future{}
	}
	return err
}

func (l *oneSidedLink) Close() error {
	for _, future := range l.futures {
		if !future.IsZero() {
			future.Discard()
		}
	}
	release(l.buffers)
	return l.messageLink.Close()
}
