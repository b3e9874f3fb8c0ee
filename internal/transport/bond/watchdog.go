package bond

import (
	"slices"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A watchdog gives up a rail that stays silent while another answers. The queue pairs' own retries last much
// longer, so that a fault of all rails at once is waited out. It runs only while something is outstanding.
type watchdog struct {
	bond   *Bond
	period time.Duration
	timer  *time.Timer
	armed  bool
	looks  int
}

func (w *watchdog) arm() {
	if w.armed || !w.bond.config.Movable || w.bond.stopping.Load() {
		return
	}
	if w.armed = true; w.timer == nil {
		w.timer = time.AfterFunc(w.period, w.fire)
	} else {
		w.timer.Reset(w.period)
	}
}

func (w *watchdog) stop() {
	if w.timer != nil {
		w.timer.Stop()
	}
}

// examineAll is for a connection that is idle, and so leaves the watchdog asleep.
func (w *watchdog) examineAll() {
	for _, r := range w.bond.rails.all {
		if r.state == railUp && w.bond.config.Movable {
			r.ping()
		}
	}
	w.arm()
}

// fire first collects the completions that are waiting, so that a busy process condemns no rail.
func (w *watchdog) fire() {
	b := w.bond
	var queues []*completion.Queue
	b.mu.Lock()
	for _, r := range b.rails.all {
		if r.state == railUp && r.busy() && !r.heard {
			queues = append(queues, r.main.parts.Queue)
		}
	}
	b.mu.Unlock()
	for _, q := range queues {
		q.Drain()
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if w.armed = false; !b.stopping.Load() {
		w.look()
	}
}

func (w *watchdog) look() {
	b := w.bond
	up := slices.DeleteFunc(slices.Clone(b.rails.all), func(r *rail) bool { return r.state != railUp })
	// A rail that has only just answered proves nothing about the others: a fault of them all may just have ended.
	witness := slices.ContainsFunc(up, func(r *rail) bool { return r.vouches && r.heard })
	w.looks++
	suspicion, lost := w.looks%standbyPeriods == 0, false
	for _, r := range up {
		switch {
		case !r.heard && r.examined && witness:
			b.lose(r, transport.Silence, wire.Timeout("the rail is silent while another answers", syscall.ETIMEDOUT))
			lost = true
		case !r.heard && r.busy():
			suspicion = true
		}
	}
	for _, r := range up {
		if r.state == railUp && suspicion {
			r.ping()
		}
		r.vouches, r.examined, r.heard = r.heard && r.examined, suspicion, false
		if r.state == railUp && r.busy() {
			w.arm()
		}
	}
	if lost {
		b.react()
	} else {
		b.flow(transport.Soon)
	}
}
