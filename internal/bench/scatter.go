package bench

import (
	"context"
	"errors"
	"math/rand/v2"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/cq"
)

const (
	// scatterReads is how many reads one Post takes.
	scatterReads = 512
	// scatterBlocks is how many blocks the target grants. Every other one is read, so that no two
	// reads can be merged.
	scatterBlocks = 2 * scatterReads
)

// A scatterLink is a client that reads blocks in a random order, each into a buffer of its own.
type scatterLink struct {
	oneSidedLink
	blocks [scatterReads]int // of the target, by slot
	ops    []channel.Op
}

func newScatterLink(ctx context.Context, conn *messageLink) (link, error) {
	l := &scatterLink{oneSidedLink: oneSidedLink{messageLink: conn, futures: make([]cq.Future, scatterReads)}}
	for slot, place := range rand.Perm(scatterReads) {
		l.blocks[slot] = 2 * place
	}
	if err := l.prepare(ctx); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func (l *scatterLink) drive(ctx context.Context, p *pass) error {
	size := l.job.Size
	for last := false; !last; {
		l.ops = l.ops[:0]
		for slot := 0; slot < scatterReads && !last; slot++ {
			last = p.next()
			if !l.job.Hollow {
				l.sent.stamp(l.buffers[slot].Bytes(), false) // which the read must replace
			}
			from := l.blocks[slot] * size
			l.ops = append(l.ops, channel.ReadOp(l.buffers[slot], l.remote.Slice(from, from+size)))
		}
		// The futures fill the slots in place.
		if _, err := l.Post(ctx, l.futures[:0], l.ops...); err != nil {
			return err
		}
		for slot := range l.ops {
			if err := l.finish(ctx, slot, readNumber+sequence(l.blocks[slot])); err != nil {
				return err
			}
		}
	}
	return l.endPass(ctx)
}
