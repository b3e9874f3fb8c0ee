//go:build linux

package soft

import "sync"

// A freeList recycles queue entries, so that an idle queue owns none. What it has in excess is left
// to the garbage collector.
type freeList[T any] struct {
	warm   []*T
	excess sync.Pool
}

const warmEntries = 1024

func (f *freeList[T]) get() *T {
	if last := len(f.warm) - 1; last >= 0 {
		entry := f.warm[last]
		f.warm = f.warm[:last]
		return entry
	}
	if entry, ok := f.excess.Get().(*T); ok {
		return entry
	}
	return new(T)
}

func (f *freeList[T]) put(entry *T) {
	if len(f.warm) < warmEntries {
		f.warm = append(f.warm, entry)
	} else {
		f.excess.Put(entry)
	}
}

// spares recycles large buffers. It keeps one, and leaves any more to the garbage collector.
type spares[T any] struct {
	warm   *T
	excess sync.Pool
}

func (s *spares[T]) get() *T {
	if spare := s.warm; spare != nil {
		s.warm = nil
		return spare
	}
	if spare, ok := s.excess.Get().(*T); ok {
		return spare
	}
	return new(T)
}

func (s *spares[T]) put(spare *T) {
	if s.warm == nil {
		s.warm = spare
	} else {
		s.excess.Put(spare)
	}
}
