package session

import (
	"context"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// A Receiver hands the messages that have arrived to readers.
type Receiver struct {
	queue   *atomic.Pointer[completion.Queue]
	closing *proto.Closing
	sender  *Sender
	ask     func() // starts a lazy message moving, and takes both locks

	mu         sync.Mutex // the receive lock
	inbox      proto.Inbox
	readers    completion.WaitQueue
	notifier   *notifier
	deadline   deadline
	heard      bool // from the peer, since the last tick
	inPlace    bool // RecvInto has been called
	dropFrames bool // the peer has broken a rule

	messages, bytes, bytesCopied uint64
}

func (r *Receiver) init(s *Session) {
	r.queue, r.closing, r.sender = &s.queue, &s.closing, &s.Sender
	r.inbox.MaxMessage = s.config.MaxMessage
	r.inbox.Credit.Init(s.config.Window, 0)
	r.ask = func() {
		s.lock()
		defer s.reactAndUnlock()
		s.inbounds.Ask()
	}
}

// add is called by the poller, for a data frame or a pack.
func (r *Receiver) add(f *transport.Arrival) error {
	if f.Copied {
		r.bytesCopied += uint64(len(f.Payload))
	}
	return r.inbox.Add(f)
}

// hasNews reports whether a reader has something to do.
func (r *Receiver) hasNews() bool {
	if r.inbox.Empty() {
		return r.closing.RecvErr != nil
	}
	return r.inbox.Ready() || r.inbox.AwaitsReader()
}

// wake tells the first reader, and the callback, of any news. It reports whether the completion queue
// has gained a sleeper.
func (r *Receiver) wake() (attend bool) {
	if r.hasNews() {
		r.readers.Wake()
	}
	return r.notifier != nil && r.notify()
}

// unlock ends a call that has taken messages.
func (r *Receiver) unlock() {
	due := r.inbox.Credit.Publish()
	r.mu.Unlock()
	if due {
		r.sender.mu.Lock()
		r.sender.returnCredit()
		r.sender.pushAndUnlock(transport.Soon)
	}
}

// Recv returns the next message.
func (r *Receiver) Recv(ctx context.Context) (mem.Buffer, error) {
	if err := r.lockReady(ctx); err != nil {
		return mem.Buffer{}, err
	}
	m := r.take()
	r.unlock()
	return m, nil
}

// RecvBatch waits for a message, and then fills messages, which is not empty, with as many as have arrived.
func (r *Receiver) RecvBatch(ctx context.Context, messages []buffer.Buffer) (n int, err error) {
	if err := r.lockReady(ctx); err != nil {
		return 0, err
	}
	for ; n < len(messages) && r.inbox.Ready(); n++ {
		messages[n] = buffer.Buffer(r.take())
	}
	r.unlock()
	return n, nil
}

// TryRecv is Recv without waiting. It polls once, unless a callback stands by for the next message.
func (r *Receiver) TryRecv() (m mem.Buffer, ok bool, err error) {
	r.mu.Lock()
	if !r.hasNews() && !r.notifier.active() {
		r.mu.Unlock()
		r.queue.Load().Poll()
		r.mu.Lock()
	}
	if r.inbox.Ready() {
		m = r.take()
		r.unlock()
		return m, true, nil
	}
	if r.inbox.Empty() {
		err = r.closing.RecvErr
	}
	ask := r.inbox.AwaitsReader()
	r.mu.Unlock()
	if ask {
		r.ask()
	}
	return mem.Buffer{}, false, err
}

func (r *Receiver) take() mem.Buffer {
	m, size := r.inbox.Take()
	r.messages++
	r.bytes += uint64(size)
	return m
}

// lockReady returns with the receive lock and a whole message at the front, or else with an error and
// no lock.
func (r *Receiver) lockReady(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	r.mu.Lock()
	if r.inbox.Ready() && !r.deadline.passed {
		return nil
	}
	err := r.await(ctx, true)
	if err != nil {
		r.mu.Unlock()
	}
	return err
}

// await returns once the first message is whole or, unless it is to ask for it, waits for a reader.
func (r *Receiver) await(ctx context.Context, ask bool) error {
	for {
		switch {
		case r.deadline.passed && !r.closing.Closed():
			r.deadline.struck = true
			return os.ErrDeadlineExceeded
		case r.inbox.Ready(), !ask && r.inbox.AwaitsReader():
			return nil
		case r.inbox.AwaitsReader():
			r.unlocked(r.ask)
		case r.inbox.Empty() && r.closing.RecvErr != nil:
			return r.closing.RecvErr
		case r.sender.holding.Load():
			r.unlocked(r.sender.release)
		default:
			if err := r.readers.Await(ctx, r.queue.Load(), &r.mu, func() bool { return r.hasNews() || r.deadline.passed }); err != nil {
				return err
			}
		}
	}
}

func (r *Receiver) unlocked(call func()) {
	r.mu.Unlock()
	defer r.mu.Lock()
	call()
}

// copyLocked is the most that Read copies at a time under the lock, which the poller needs.
const copyLocked = 1 << 10

// Read treats the messages as a stream of bytes. It waits for one, unless p is empty.
func (r *Receiver) Read(p []byte) (n int, err error) {
	if len(p) == 0 {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.closing.Closed() {
			return 0, net.ErrClosed
		}
		return 0, nil
	}
	type part struct {
		from mem.View
		at   int
	}
	var scratch [16]part
	later := scratch[:0]
	for n == 0 { // a peer could send empty messages
		if err := r.lockReady(context.Background()); err != nil {
			return 0, err
		}
		for n < len(p) && r.inbox.Ready() && len(later) < cap(later) {
			view, last := r.inbox.TakeBytes(len(p) - n)
			if len(view.Data) > copyLocked {
				later = append(later, part{view, n})
			} else {
				copy(p[n:], view.Data)
				view.Block.Unref()
			}
			if n += len(view.Data); last {
				r.messages++
			}
		}
		r.bytes += uint64(n)
		r.unlock()
	}
	for _, part := range later {
		copy(p[part.at:], part.from.Data)
		part.from.Block.Unref()
	}
	return n, nil
}

// SetDeadline makes every Recv and Read fail from a time on, or never if that is zero.
func (r *Receiver) SetDeadline(at time.Time) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closing.Closed() {
		return net.ErrClosed
	}
	r.deadline.set(at, &r.mu, r)
	return nil
}

func (r *Receiver) deadlinePassed() { r.readers.Wake() }
