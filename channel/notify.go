package channel

import "github.com/verbena-rdma/verbena/cq"

// A notifier runs a connection's callback. Its fields are guarded by the connection's lock.
type notifier struct {
	executor cq.Executor
	callback func()
	running  bool
	toldEnd  bool
	sleeping bool // counted among the completion queue's sleepers
}

// OnReadable has callback called whenever TryRecv has a message, and once more when it has an
// error, so that a connection needs no goroutine while it is idle. Calls for one connection never
// overlap, and one follows at once if the last left messages unread. A local Close causes that last
// call too, and does not wait for it.
//
// The executor, such as an ants pool, runs the calls. If it is nil or refuses one, the call gets a
// goroutine of its own. A nil callback ends the calls.
func (c *Conn) OnReadable(executor cq.Executor, callback func()) {
	c.mu.Lock()
	defer c.unlock()
	if c.readable == nil {
		c.readable = &notifier{}
	}
	c.readable.executor, c.readable.callback, c.readable.toldEnd = executor, callback, false
	c.notifyReadable()
}

// notifyReadable starts a call if one is due. The goroutine keeps a Submit that blocks away from
// whoever is polling.
func (c *Conn) notifyReadable() {
	n := c.readable
	active := n.callback != nil && !n.toldEnd
	if sleeping := active && !c.life.ended && !c.life.closing; sleeping != n.sleeping {
		n.sleeping = sleeping
		c.addSleeper(sleeping)
	}
	if !active || n.running {
		return
	}
	n.toldEnd = c.inbox.size == 0 && c.life.recvErr != nil
	if n.toldEnd || c.inbox.ready() || c.largeAwaitsAsking() {
		n.running = true
		go c.runCallback(n.executor, n.callback)
	}
}

func (c *Conn) runCallback(executor cq.Executor, callback func()) {
	task := func() {
		defer c.finishCallback() // an executor may survive a panic
		callback()
	}
	if executor == nil || executor.Submit(task) != nil {
		task()
	}
}

func (c *Conn) finishCallback() {
	c.mu.Lock()
	defer c.unlock()
	c.readable.running = false
	c.notifyReadable()
}
