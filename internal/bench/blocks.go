package bench

import (
	"context"
	"errors"
	"math/rand/v2"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/cq"
)

const (
	// listsInFlight lets one list travel while the client checks the other.
	listsInFlight = 2
	// maxListBytes shortens the lists of large blocks.
	maxListBytes = 32 << 20
)

// listLength is how many blocks a full list has.
func (j Job) listLength() int { return min(max(maxListBytes/j.Size, 1), scatterReads) }

// listedPages is how many pages each end has, for all the lists in flight.
func (j Job) listedPages() int { return listsInFlight * j.listLength() }

// A pageList is a block list that is prepared once and read many times.
type pageList struct {
	channel.BlockList
	local, remote []int     // the pages of a full list
	future        cq.Future // zero unless the list is in flight
}

// A blocksLink is a client that keeps block lists in flight. The lists' pages alternate at both
// ends, so that no two blocks of a list can be merged.
type blocksLink struct {
	*messageLink
	remote channel.Remote
	memory buffer.Buffer
	lists  [listsInFlight]pageList
}

func newBlocksLink(ctx context.Context, conn *messageLink) (link, error) {
	remote, err := conn.openTarget(ctx)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	memory, err := conn.Alloc(ctx, conn.job.listedPages()*conn.job.Size)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	touch(memory.Bytes())
	l := &blocksLink{messageLink: conn, remote: remote, memory: memory}
	for i := range l.lists {
		l.lists[i].local, l.lists[i].remote = shuffledPages(i, l.job.listLength()), shuffledPages(i, l.job.listLength())
	}
	return l, nil
}

// shuffledPages gives the n pages of one list, in a random order.
func shuffledPages(list, n int) []int {
	pages := rand.Perm(n)
	for i, place := range pages {
		pages[i] = place*listsInFlight + list
	}
	return pages
}

func (l *blocksLink) page(index int) []byte { return l.memory.Bytes()[index*l.job.Size:][:l.job.Size] }

func (l *blocksLink) drive(ctx context.Context, p *pass) error {
	for turn, last := 0, false; !last; turn++ {
		list := &l.lists[turn%listsInFlight]
		if err := l.finish(ctx, list); err != nil {
			return err
		}
		var n int
		n, last = p.take(len(list.local))
		if err := l.start(ctx, list, n); err != nil {
			return err
		}
	}
	for i := range l.lists {
		if err := l.finish(ctx, &l.lists[i]); err != nil {
			return err
		}
	}
	return l.endPass(ctx)
}

// start reads the list's first n pages. Only the last list of a counted pass is short.
func (l *blocksLink) start(ctx context.Context, list *pageList, n int) error {
	if list.Len() != n {
		list.Reset()
		list.AddPages(l.job.Size, channel.Pages{Indices: list.local[:n]}, channel.Pages{Indices: list.remote[:n]})
	}
	if !l.job.Hollow {
		for _, index := range list.local[:n] {
			l.sent.stamp(l.page(index), false) // which the read must replace
		}
	}
	transfer, err := l.ReadBlocks(ctx, l.memory, l.remote, &list.BlockList, nil)
	list.future = transfer.Future
	return err
}

// finish waits for a list, if it is in flight. Each page must then hold the number of its source.
func (l *blocksLink) finish(ctx context.Context, list *pageList) error {
	if list.future.IsZero() {
		return nil
	}
	if err := consume(ctx, &list.future); err != nil || l.job.Hollow {
		return err
	}
	for i, index := range list.local[:list.Len()] {
		number := readNumber + sequence(list.remote[i])
		if _, err := number.check(l.page(index), l.job.Size); err != nil {
			return err
		}
	}
	return nil
}

func (l *blocksLink) Close() error {
	for i := range l.lists {
		if future := l.lists[i].future; !future.IsZero() {
			future.Discard()
		}
	}
	l.memory.Release()
	return l.messageLink.Close()
}
