package bond

import "sync"

// A worker runs tasks one at a time, on a goroutine that exists only while there are some.
type worker struct {
	running sync.WaitGroup
	tasks   queue[func()]
	working bool
}

// later is called with mu held, and never once wait may have been.
func (w *worker) later(mu *sync.Mutex, task func()) {
	if w.tasks.push(task); w.working {
		return
	}
	w.working = true
	w.running.Go(func() {
		for mu.Lock(); w.tasks.len() > 0; mu.Lock() {
			next := w.tasks.pop()
			mu.Unlock()
			next()
		}
		w.working = false
		mu.Unlock()
	})
}

func (w *worker) wait() { w.running.Wait() }
