package session

import "github.com/verbena-rdma/verbena/internal/completion"

// A notifier runs a connection's callback. The receive lock guards it.
type notifier struct {
	executor completion.Executor
	callback func()
	running  bool
	toldEnd  bool
	sleepsOn *completion.Queue // that counts it among its sleepers
}

func (n *notifier) active() bool { return n != nil && n.callback != nil && !n.toldEnd }

// OnReadable has executor call callback whenever a reader has something to do, one call at a time.
func (r *Receiver) OnReadable(executor completion.Executor, callback func()) {
	r.changeNotifier(func() {
		if r.notifier == nil {
			r.notifier = &notifier{}
		}
		r.notifier.executor, r.notifier.callback, r.notifier.toldEnd = executor, callback, false
	})
}

func (r *Receiver) changeNotifier(change func()) {
	r.mu.Lock()
	change()
	attend := r.notify()
	r.mu.Unlock()
	if attend {
		r.queue.Load().Attend()
	}
}

// notify starts a call if one is due, and reports whether the completion queue has gained a sleeper.
// The goroutine keeps a Submit that blocks away from whoever is polling.
func (r *Receiver) notify() (attend bool) {
	n := r.notifier
	var queue *completion.Queue
	if n.active() && !r.closing.Ended() && !r.closing.Closed() {
		queue = r.queue.Load()
	}
	if queue != n.sleepsOn {
		if n.sleepsOn != nil {
			n.sleepsOn.AddSleepers(-1)
		}
		if n.sleepsOn, attend = queue, queue != nil; attend {
			queue.AddSleepers(1)
		}
	}
	if n.active() && !n.running && r.hasNews() {
		n.running, n.toldEnd = true, r.inbox.Empty()
		go r.runCallback(n.executor, n.callback)
	}
	return attend
}

func (r *Receiver) runCallback(executor completion.Executor, callback func()) {
	task := func() {
		defer r.changeNotifier(func() { r.notifier.running = false }) // an executor may survive a panic
		callback()
	}
	if executor == nil || executor.Submit(task) != nil {
		task()
	}
}
