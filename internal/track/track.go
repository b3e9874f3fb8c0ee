// Package track records where buffers, futures and verbs objects were made, while a leak check
// is running. At other times it costs one atomic load for each.
package track

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

var (
	watchers atomic.Int32
	serial   atomic.Uint64
	live     sync.Map // of *Item, as keys
)

// An Item is one live resource. The nil Item stands for a resource made while nobody watched.
type Item struct {
	kind    string
	serial  uint64
	callers []uintptr
}

// Begin records a new resource. Its owner calls End when the resource is given back.
func Begin(kind string) *Item {
	if watchers.Load() == 0 {
		return nil
	}
	return record(kind)
}

func record(kind string) *Item {
	var callers [16]uintptr
	n := runtime.Callers(3, callers[:])
	item := &Item{kind: kind, serial: serial.Add(1), callers: callers[:n]}
	live.Store(item, struct{}{})
	return item
}

// End forgets the resource.
func (i *Item) End() {
	if i != nil {
		live.Delete(i)
	}
}

// Kind is what Begin was told.
func (i *Item) Kind() string { return i.kind }

// String gives the kind of the resource and the stack that made it.
func (i *Item) String() string {
	var text strings.Builder
	text.WriteString(i.kind + ", made at")
	frames := runtime.CallersFrames(i.callers)
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		fmt.Fprintf(&text, "\n\t%s\n\t\t%s:%d", frame.Function, frame.File, frame.Line)
	}
	return text.String()
}

// Watch starts recording. Stop, which is called once, returns the resources that were made since
// and are still live, oldest first.
func Watch() (stop func() []*Item) {
	watchers.Add(1)
	start := serial.Load()
	return func() []*Item {
		watchers.Add(-1)
		var left []*Item
		for key := range live.Range {
			if item, ok := key.(*Item); ok && item.serial > start {
				left = append(left, item)
			}
		}
		slices.SortFunc(left, func(a, b *Item) int { return cmp.Compare(a.serial, b.serial) })
		return left
	}
}
