package bench

import (
	"context"
	"io"
	"net"
	"time"
)

// readAhead is the least that a receiver asks for, so that small messages share a read as they
// would in any real program.
const readAhead = 64 << 10

// A streamLink does its work on a net.Conn, with the same code for Go's TCP and for Verbena's.
type streamLink struct {
	net.Conn
	job       Job
	memory    []byte
	sent, got sequence
}

func newStreamLink(conn net.Conn, job Job) *streamLink {
	count := 1
	if job.Work == OneWay {
		count = max(readAhead/job.Size, 1)
	} else if job.Rate > 0 {
		count = 2 // a request and a reply
	}
	l := &streamLink{Conn: conn, job: job, memory: make([]byte, count*job.Size)}
	touch(l.memory)
	return l
}

func acceptStream(ctx context.Context, listener net.Listener, job Job) (link, error) {
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	conn, err := listener.Accept()
	if err != nil {
		return nil, err
	}
	return newStreamLink(conn, job), nil
}

// watch makes the end of ctx interrupt reads and writes.
func (l *streamLink) watch(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = l.SetDeadline(time.Unix(1, 0)) }) // fails only once closed
}

func (l *streamLink) drive(ctx context.Context, p *pass) error {
	defer l.watch(ctx)()
	if l.job.Rate > 0 {
		return drivePaced(ctx, l, p, l.job.Rate)
	}
	message := l.memory[:l.job.Size]
	for last := false; !last; {
		last = p.next()
		l.sent.stamp(message, last)
		if l.job.EveryByte {
			fill(message)
		}
		if _, err := l.Write(message); err != nil {
			return err
		}
		if l.job.Work == RoundTrip {
			if _, err := l.receive(message); err != nil {
				return err
			}
			p.lap()
		}
	}
	if l.job.Work == RoundTrip {
		return nil
	}
	_, err := l.receive(message[:stampSize])
	return err
}

func (l *streamLink) request(_ context.Context, last bool) error {
	message := l.memory[:l.job.Size]
	l.sent.stamp(message, last)
	_, err := l.Write(message)
	return err
}

func (l *streamLink) awaitReply(context.Context) (last bool, err error) {
	return l.receive(l.memory[l.job.Size:])
}

func (l *streamLink) receive(message []byte) (last bool, err error) {
	if _, err := io.ReadFull(l.Conn, message); err != nil {
		return false, err
	}
	return l.check(message)
}

func (l *streamLink) check(message []byte) (last bool, err error) {
	if l.job.EveryByte {
		return l.got.checkFilled(message, len(message))
	}
	return l.got.check(message, len(message))
}

func (l *streamLink) answer(ctx context.Context) error {
	defer l.watch(ctx)()
	if l.job.Work == OneWay {
		return l.sink()
	}
	message := l.memory[:l.job.Size]
	for last := false; !last; {
		var err error
		if last, err = l.receive(message); err != nil {
			return err
		}
		if _, err := l.Write(message); err != nil {
			return err
		}
	}
	return nil
}

func (l *streamLink) sink() error {
	size, held := l.job.Size, 0
	for last := false; !last; {
		n, err := io.ReadAtLeast(l.Conn, l.memory[held:], size-held)
		if err != nil {
			return err
		}
		unread := l.memory[:held+n]
		for ; len(unread) >= size; unread = unread[size:] {
			if last, err = l.check(unread[:size]); err != nil {
				return err
			}
		}
		held = copy(l.memory, unread)
	}
	receipt := l.memory[:stampSize]
	l.sent.stamp(receipt, true)
	_, err := l.Write(receipt)
	return err
}
