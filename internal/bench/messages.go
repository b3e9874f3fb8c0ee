package bench

import (
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

// batchSize is how many messages one batch call takes.
const batchSize = 64

// A messageLink does its work through the zero-copy API.
type messageLink struct {
	*channel.Conn
	job       Job
	sent, got sequence
	header    [stampSize]byte // of the message being sent
}

func (l *messageLink) send(ctx context.Context, size int, last bool) error {
	b, err := l.Alloc(ctx, size)
	if err != nil {
		return err
	}
	return l.stampAndSend(ctx, b, last)
}

func (l *messageLink) stampAndSend(ctx context.Context, b buffer.Buffer, last bool) error {
	message := b.Bytes()
	l.sent.stamp(message, last)
	if l.job.EveryByte {
		fill(message)
	}
	if l.job.stampsHeader(len(message)) {
		return l.sendWithHeader(ctx, message[:stampSize], b)
	}
	return l.Send(ctx, b)
}

// sendWithHeader takes b. The stamp may be part of it.
func (l *messageLink) sendWithHeader(ctx context.Context, stamp []byte, b buffer.Buffer) error {
	copy(l.header[:], stamp)
	return l.SendMessage(ctx, l.header[:], b)
}

// check accepts only the next message, of that size.
func (l *messageLink) check(m buffer.Buffer, size int) (last bool, err error) {
	if l.job.stampsHeader(size) && m.Len() == size {
		return l.got.check(m.Header(), stampSize)
	}
	if l.job.EveryByte {
		return l.got.checkFilled(m.Bytes(), size)
	}
	return l.got.check(m.Bytes(), size)
}

func (l *messageLink) receive(ctx context.Context, size int) (last bool, err error) {
	m, err := l.Recv(ctx)
	if err != nil {
		return false, err
	}
	last, err = l.check(m, size)
	m.Release()
	return last, err
}

// awaitReceipt returns once the server has the last message of a one-way pass.
func (l *messageLink) awaitReceipt(ctx context.Context) error {
	_, err := l.receive(ctx, stampSize)
	return err
}

func (l *messageLink) drive(ctx context.Context, p *pass) error {
	switch {
	case l.job.Rate > 0:
		return drivePaced(ctx, l, p, l.job.Rate)
	case l.job.Work == RoundTrip:
		return l.ping(ctx, p)
	case l.job.Work == Batched:
		return l.sendBatches(ctx, p)
	}
	for last := false; !last; {
		last = p.next()
		if err := l.send(ctx, l.job.Size, last); err != nil {
			return err
		}
	}
	return l.awaitReceipt(ctx)
}

func (l *messageLink) ping(ctx context.Context, p *pass) error {
	for last := false; !last; p.lap() {
		last = p.next()
		if err := l.send(ctx, l.job.Size, last); err != nil {
			return err
		}
		if _, err := l.receive(ctx, l.job.Size); err != nil {
			return err
		}
	}
	return nil
}

func (l *messageLink) request(ctx context.Context, last bool) error {
	return l.send(ctx, l.job.Size, last)
}

func (l *messageLink) awaitReply(ctx context.Context) (last bool, err error) {
	return l.receive(ctx, l.job.Size)
}

func (l *messageLink) sendBatches(ctx context.Context, p *pass) error {
	batch := make([]buffer.Buffer, 0, batchSize)
	for last := false; !last; batch = batch[:0] {
		for !last && len(batch) < cap(batch) {
			b, err := l.Alloc(ctx, l.job.Size)
			if err != nil {
				release(batch)
				return err
			}
			last = p.next()
			l.sent.stamp(b.Bytes(), last)
			batch = append(batch, b)
		}
		if _, err := l.SendBatch(ctx, batch); err != nil {
			return err
		}
	}
	return l.awaitReceipt(ctx)
}

func release(buffers []buffer.Buffer) {
	for _, b := range buffers {
		b.Release()
	}
}

func (l *messageLink) answer(ctx context.Context) error {
	switch l.job.Work {
	case RoundTrip:
		return l.echo(ctx)
	case Batched:
		return l.receiveBatches(ctx)
	}
	for last := false; !last; {
		var err error
		if last, err = l.receive(ctx, l.job.Size); err != nil {
			return err
		}
	}
	return l.send(ctx, stampSize, true)
}

func (l *messageLink) echo(ctx context.Context) error {
	for last := false; !last; {
		m, err := l.Recv(ctx)
		if err != nil {
			return err
		}
		if last, err = l.check(m, l.job.Size); err != nil {
			m.Release()
			return err
		}
		if l.job.stampsHeader(l.job.Size) {
			err = l.sendWithHeader(ctx, m.Header(), m)
		} else {
			err = l.Send(ctx, m)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *messageLink) receiveBatches(ctx context.Context) error {
	batch := make([]buffer.Buffer, batchSize)
	for last := false; !last; {
		n, err := l.RecvBatch(ctx, batch)
		for _, m := range batch[:n] {
			if err == nil {
				last, err = l.got.check(m.Bytes(), l.job.Size)
			}
			m.Release()
		}
		if err != nil {
			return err
		}
	}
	return l.send(ctx, stampSize, true)
}

// ownSlots is how many messages a sender's own memory holds: one to fill while another travels.
const ownSlots = 2

// An ownLink is a client that sends from memory which it mapped and registered itself.
type ownLink struct {
	*messageLink
	region *buffer.Region
}

func newOwnLink(ep *channel.Endpoint, l *messageLink) (link, error) {
	memory, err := mapMemory(ownSlots * l.job.Size)
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	region, err := ep.Register(memory)
	if err != nil {
		return nil, errors.Join(err, l.Close(), unmapMemory(memory))
	}
	return ownLink{l, region}, nil
}

func (l ownLink) drive(ctx context.Context, p *pass) error {
	for last := false; !last; {
		offset := int(l.sent%ownSlots) * l.job.Size
		if err := l.region.Wait(ctx, offset, l.job.Size); err != nil {
			return err
		}
		b, err := l.region.Buffer(offset, l.job.Size)
		if err != nil {
			return err
		}
		last = p.next()
		if err := l.stampAndSend(ctx, b, last); err != nil {
			return err
		}
	}
	return l.awaitReceipt(ctx)
}

func (l ownLink) Close() error {
	err := l.messageLink.Close()
	memory := l.region.Bytes()
	if busy := l.region.Close(); busy != nil {
		return errors.Join(err, busy) // the device may still read the memory, so it stays mapped
	}
	return errors.Join(err, unmapMemory(memory))
}
