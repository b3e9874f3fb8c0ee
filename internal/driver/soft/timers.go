//go:build linux

package soft

import (
	"container/heap"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/epoll"
)

// timers holds the deadlines of a context's work. A deadline is a time since the epoch, or 0 for none.
type timers struct {
	deadline time.Duration // the earliest, which fd is set for
	paused   pauseHeap
	accept   time.Duration // of the next try at the listener
	held     time.Duration // of the first delayed completion
	fd       int
}

func (d *Device) openTimer() error {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("timerfd_create", err)
	}
	d.timers.fd = fd
	return d.watch(fd, epoll.Readable, func(epoll.Events) { d.expire() })
}

func earlier(a, b time.Duration) time.Duration {
	if a == 0 || b != 0 && b < a {
		return b
	}
	return a
}

// retime sets the descriptor for the earliest deadline, or stops it.
func (d *Device) retime() {
	t := &d.timers
	next := earlier(t.accept, t.held)
	if len(t.paused) > 0 {
		next = earlier(next, t.paused[0].out.resumeAt)
	}
	if next == t.deadline {
		return
	}
	t.deadline = next
	var spec unix.ItimerSpec
	if next != 0 {
		spec.Value = unix.NsecToTimespec(int64(max(next-d.now(), 1)))
	}
	_ = unix.TimerfdSettime(t.fd, 0, &spec, nil) // fails only for bad arguments
}

func (d *Device) expire() {
	t, now := &d.timers, d.now()
	for len(t.paused) > 0 && t.paused[0].out.resumeAt <= now {
		q := t.paused[0]
		heap.Pop(&t.paused)
		q.resume()
	}
	if t.accept != 0 && t.accept <= now {
		t.accept = 0
		d.accept()
	}
	if t.held != 0 && t.held <= now {
		d.releaseHeld()
	}
	d.retime()
}

func (q *qp) startTimer(delay time.Duration) {
	q.stopTimer()
	q.out.resumeAt = q.dev.now() + delay
	heap.Push(&q.dev.timers.paused, q)
	q.dev.retime()
}

func (q *qp) stopTimer() {
	if q.out.resumeAt != 0 {
		heap.Remove(&q.dev.timers.paused, q.out.timerIndex)
		q.dev.retime()
	}
}

// A pauseHeap orders queue pairs by the time at which each resumes sending.
type pauseHeap []*qp

func (p pauseHeap) Len() int           { return len(p) }
func (p pauseHeap) Less(i, j int) bool { return p[i].out.resumeAt < p[j].out.resumeAt }

func (p pauseHeap) Swap(i, j int) {
	p[i], p[j] = p[j], p[i]
	p[i].out.timerIndex, p[j].out.timerIndex = i, j
}

func (p *pauseHeap) Push(x any) {
	q := x.(*qp)
	q.out.timerIndex = len(*p)
	*p = append(*p, q)
}

func (p *pauseHeap) Pop() any {
	last := len(*p) - 1
	q := (*p)[last]
	q.out.resumeAt = 0
	(*p)[last], *p = nil, (*p)[:last]
	return q
}

// rnrDelay decodes an RNR timer, which runs 10, 20, 30, 40, 60, 80, 120 µs and so on.
func rnrDelay(code uint8) time.Duration {
	const unit = 10 * time.Microsecond
	switch code &= 31; {
	case code == 0:
		return unit << 16
	case code == 1:
		return unit
	case code%2 == 0:
		return unit << (code / 2)
	}
	return 3 * unit << (code/2 - 1)
}

func ackTimeout(code uint8) time.Duration { return 4096 * time.Nanosecond << code }
