package mem

import "sync/atomic"

const cacheLine = 64

// A returnStack carries released blocks from any goroutine to their pool or ring, with no lock.
//
// An owner that must hear of releases at once, because it has waiters or is closed, calls watch and
// then takeAll. A release pushes and then looks for watchers, so one of the two sees the other.
type returnStack struct {
	_        [cacheLine]byte // keeps releases off the cache lines that the owner writes
	top      atomic.Pointer[Block]
	watchers atomic.Int32
	notify   func() // called after each push while there are watchers; set before the first push
	_        [cacheLine]byte
}

// push adds a list of blocks, which next links from newest to oldest.
func (s *returnStack) push(newest, oldest *Block) {
	for {
		top := s.top.Load()
		oldest.next = top
		if s.top.CompareAndSwap(top, newest) {
			break
		}
	}
	if s.watchers.Load() != 0 {
		s.notify()
	}
}

// takeAll empties the stack, and returns its blocks with the oldest first.
func (s *returnStack) takeAll() (oldest *Block) {
	if s.top.Load() == nil {
		return nil
	}
	for b := s.top.Swap(nil); b != nil; {
		older := b.next
		b.next, oldest = oldest, b
		b = older
	}
	return oldest
}

func (s *returnStack) watch()   { s.watchers.Add(1) }
func (s *returnStack) unwatch() { s.watchers.Add(-1) }
