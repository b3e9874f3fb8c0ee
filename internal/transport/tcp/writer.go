//go:build linux

package tcp

import (
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/race"
	"github.com/verbena-rdma/verbena/internal/socket"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
)

const (
	// writeBytes bounds one write, and pushBytes all that are made with one hold of the send lock.
	writeBytes, pushBytes = 1 << 20, 4 << 20
	// A part of up to copyBytes is copied beside its head, which is cheaper than a vector of its own.
	copyBytes    = 1 << 10
	scratchBytes = 32 << 10
	maxVectors   = 256
)

// A writerState says whether a writer can write. A blocked one goes on when epoll reports room in its socket.
type writerState uint8

const (
	noSocket writerState = iota
	flowing
	blocked
)

// A writer is a link's packet.Medium. The send lock guards it.
type writer struct {
	*packet.Outbox
	link  *Link
	state writerState
	// written counts all that the socket has taken, and payloadEnd is where its last payload ends.
	written, payloadEnd uint64
}

// Push implements transport.Link.
func (w *writer) Push(urgency transport.Urgency) (poll bool) {
	if w.StillHolds(urgency) || !w.Pending() || w.state != flowing {
		return false
	}
	if held, began := w.Hold(urgency); held {
		return began
	}
	w.write()
	return w.state == blocked
}

// resume is called by a poller, when the socket has room.
func (w *writer) resume() {
	if w.state == blocked {
		w.write()
		w.link.Progress()
	}
}

// write sends what is queued, until the socket is full.
func (w *writer) write() {
	g, _ := gatherings.Get().(*gathering)
	defer gatherings.Put(g)
	state := flowing
	for total := 0; state == flowing && w.Pending(); {
		size := g.gather(w.Outbox)
		race.Sending()
		n, errno := g.vectors.Send(w.link.socket.FD(), g.parts)
		if errno != 0 {
			n = 0
		}
		if errno != 0 && errno != syscall.EAGAIN {
			w.Abort(causeOf("sendmsg", errno))
		}
		w.CountDoorbell()
		w.advance(n)
		if total += n; n < size || total >= pushBytes {
			state = blocked
		}
	}
	w.setState(state)
}

func (w *writer) advance(n int) {
	payloadBefore := w.Outbox.Delivered()
	w.written += uint64(n)
	for n > 0 {
		step := min(n, w.First().Unsent())
		w.Advance(step)
		n -= step
	}
	if w.Outbox.Delivered() != payloadBefore {
		w.payloadEnd = w.written
	}
}

// setState has epoll watch a blocked writer, and the completion queue count it.
func (w *writer) setState(state writerState) {
	wasBlocked, l := w.state == blocked, w.link
	if w.state = state; wasBlocked == (state == blocked) {
		return
	}
	events, sleepers := epoll.Readable|epoll.Writable, int32(1)
	if wasBlocked {
		events, sleepers = epoll.Readable, -1
	}
	_ = l.shard.sockets.Modify(l.socket.FD(), events, l.token) // fails only once the link has stopped reading
	l.shard.Queue.AddSleepers(sleepers)
}

// Delivered implements transport.Link. It leaves out what the peer's kernel has not acknowledged.
func (w *writer) Delivered() uint64 {
	if w.state == noSocket {
		return 0
	}
	queued, _ := unix.IoctlGetInt(w.link.socket.FD(), unix.SIOCOUTQ) // a socket that cannot tell counts as empty
	return min(w.written-min(uint64(queued), w.written), w.payloadEnd)
}

// Detach implements packet.Medium.
func (w *writer) Detach() { w.link.detach() }

// Close implements packet.Medium.
func (w *writer) Close() error { return w.link.close() }

// A gathering describes one write. Writers share them, so that an idle link has none.
type gathering struct {
	scratch []byte
	parts   [][]byte
	copying bool // the last part ends where scratch does
	vectors socket.Vectors
}

var gatherings = sync.Pool{New: func() any { return &gathering{scratch: make([]byte, 0, scratchBytes)} }}

// gather lists the next bytes of an outbox, and returns how many they are.
func (g *gathering) gather(o *packet.Outbox) (size int) {
	g.scratch, g.parts, g.copying = g.scratch[:0], g.parts[:0], false
	for p := o.First(); p != nil && g.hasRoom(size); p = o.After(p) {
		offset := p.Sent() - p.HeadLen()
		if offset < 0 {
			start := len(g.scratch)
			g.scratch = p.AppendHead(g.scratch)
			g.addScratch(start + p.Sent())
			size, offset = size-offset, 0
		}
		for part, userOwned := p.Payload(offset); len(part) > 0; part, userOwned = p.Payload(offset) {
			if !g.hasRoom(size) {
				return size
			}
			part = part[:min(len(part), writeBytes)]
			if len(part) <= copyBytes && !userOwned { // the kernel reports a fault that would kill us
				g.scratch = append(g.scratch, part...)
				g.addScratch(len(g.scratch) - len(part))
			} else {
				g.parts, g.copying = append(g.parts, part), false
			}
			size, offset = size+len(part), offset+len(part)
		}
	}
	return size
}

func (g *gathering) hasRoom(size int) bool {
	return size < writeBytes && len(g.parts) < maxVectors && len(g.scratch)+max(packet.MaxHead, copyBytes) <= scratchBytes
}

// addScratch adds the end of scratch to the write.
func (g *gathering) addScratch(from int) {
	if last := len(g.parts) - 1; g.copying {
		g.parts[last] = g.parts[last][:len(g.parts[last])+len(g.scratch)-from]
	} else {
		g.parts, g.copying = append(g.parts, g.scratch[from:]), true
	}
}
