package completion

import "sync"

// An Executor runs functions on its own goroutines. Submit may block. It does not run a function
// for which it returns an error.
type Executor interface {
	Submit(task func()) error
}

type call struct {
	executor Executor
	callback func(Result)
	result   Result
}

// A dispatcher hands callbacks to their executors in order, so that no poller waits for Submit.
// Its goroutine exists only while there are calls, so nothing has to stop it, and a callback can
// close the queue that it came from.
type dispatcher struct {
	mu      sync.Mutex
	calls   []call
	running bool
}

func (d *dispatcher) add(c call) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls = append(d.calls, c)
	if !d.running {
		d.running = true
		go d.run()
	}
}

func (d *dispatcher) run() {
	for calls := d.swap(nil); len(calls) > 0; calls = d.swap(calls) {
		for _, c := range calls {
			if c.executor == nil || c.executor.Submit(func() { c.callback(c.result) }) != nil {
				c.callback(c.result)
			}
		}
	}
}

// swap trades finished calls for waiting ones. If there are none, the goroutine must end.
func (d *dispatcher) swap(finished []call) []call {
	clear(finished)
	d.mu.Lock()
	defer d.mu.Unlock()
	calls := d.calls
	d.calls, d.running = finished[:0], len(calls) > 0
	return calls
}
