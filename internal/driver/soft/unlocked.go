//go:build linux

package soft

import (
	"bytes"
	"sync"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// An unlockedWrite is the last write of a post, made after the device's lock is released. The system
// call is most of a post's cost, and under that lock the posts of all streams would queue behind it.
type unlockedWrite struct {
	running sync.Mutex // ranks below the device's lock, and guards the rest
	batch   *batch
	rest    *bytes.Buffer
	errno   syscall.Errno
	ended   time.Duration
}

// sendAllButLast is startSending on a stream. It may leave a batch unwritten, on the wire that it returns.
//
// The write reads registered memory, which only the end of an RC request may give back meanwhile.
// Other requests end as they are sent, and the memory of an answer can be withdrawn by a key.
func (q *qp) sendAllButLast() (unwritten *socketWire) {
	d, l := q.dev, q.link
	if q.typ != driver.RC || l.users > 1 || q.in.answers != nil {
		q.startSending()
		return nil
	}
	if q.schedule(l); l.fill(postBytes) {
		d.kick()
	}
	w, _ := l.wire.(*socketWire)
	if w.batch == nil || q.attr.State != driver.StateRTS || d.unsettled {
		w.flush()
		return nil
	}
	return w
}

// unlockForWrite releases the device's lock. The caller must go on to writeUnlocked.
func (w *socketWire) unlockForWrite() {
	u, d := &w.unlocked, w.link.dev
	u.running.Lock()
	u.batch, w.batch, w.link.writing = w.batch, nil, w
	d.streams.writes.Add(1)
	d.mu.Unlock()
}

func (w *socketWire) writeUnlocked() {
	u, d := &w.unlocked, w.link.dev
	rest, errno := w.write(u.batch)
	u.batch, u.rest, u.errno, u.ended = nil, rest, errno, d.now()
	d.streams.writes.Done()
	u.running.Unlock()
	if rest != nil || errno != 0 {
		d.mu.Lock()
		w.link.awaitWrite()
		d.unlock()
	}
}

// awaitWrite waits for the unlocked write of l, which may be nil, and acts on its outcome. It comes
// before more output, before the socket is closed, and before a request gives its memory back.
func (l *link) awaitWrite() {
	if l != nil && l.writing != nil {
		l.writing.finishWrite()
	}
}

func (w *socketWire) finishWrite() {
	u := &w.unlocked
	u.running.Lock()
	rest, errno := u.rest, u.errno
	u.rest, w.link.writing, w.link.flood.last = nil, nil, u.ended
	u.running.Unlock()
	w.wrote(rest, errno)
}
