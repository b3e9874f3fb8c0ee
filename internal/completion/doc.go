// Package completion turns completion queues into wake-ups. It fetches and acknowledges events, arms
// and drains queues, and has the one way in which Verbena waits for them: a [Cond].
//
// A waiter spins if it can: it polls the queue for everyone. If that ends its wait, it has cost no
// system call. Otherwise it arms the queue, and parks:
//
//	spin.go         the spinner's loop; spinpolicy.go decides whether it runs, and for how long
//	fdwaiter.go     the first to park waits on the descriptor itself, and wakes later ones
//	channel.go      the reactor's turn, for when no waiter does either
//	deferredarm.go  a spinner that got what it wanted leaves the queue unarmed for its next visit
//	handoff.go      nobody polls while enough goroutines have been woken to fill every processor
//	tuning.go       every number, with its reason
//
// Locks are taken in the order Channel, Queue, and then whatever the Sink takes. The Queue's is what
// the other packages call the poll lock.
package completion
