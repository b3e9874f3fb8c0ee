package bench

import (
	"context"
	"io"
	"sync"
	"time"
)

// wakeMargin is how long before a request is due the pacer stops sleeping and watches the clock.
const wakeMargin = 60 * time.Microsecond

// A requester is a client whose requests and replies may each have a goroutine.
type requester interface {
	request(ctx context.Context, last bool) error
	awaitReply(ctx context.Context) (last bool, err error)
	io.Closer
}

// drivePaced sends requests on a fixed schedule, which a late request or reply does not move.
// Another goroutine waits for the replies, so the server pays for waking it as it would for any client.
func drivePaced(ctx context.Context, l requester, p *pass, rate int) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	abort := func(err error) {
		fail(err)
		l.Close() // wakes the other goroutine, also on a net.Conn
	}
	var replies sync.WaitGroup
	replies.Go(func() {
		for last := false; !last; {
			var err error
			if last, err = l.awaitReply(ctx); err != nil {
				abort(err)
				return
			}
		}
	})
	for last := false; !last && ctx.Err() == nil; {
		due := time.Duration(p.done+1) * time.Second / time.Duration(rate)
		p.times.Add(waitUntil(p.began.Add(due)))
		last = p.next()
		if err := l.request(ctx, last); err != nil {
			abort(err)
		}
	}
	replies.Wait()
	return context.Cause(ctx)
}

// waitUntil returns at due or later, and says how much later.
func waitUntil(due time.Time) time.Duration {
	for {
		switch left := time.Until(due); {
		case left <= 0:
			return -left
		case left > wakeMargin:
			nap(left - wakeMargin)
		}
	}
}
