package rc

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A request is one entry of a send queue: a frame, a one-sided operation, or a change to a memory
// window. It holds references to all the memory that it names.
type request struct {
	next *request
	op   driver.Op
	transport.Frame
	sges []driver.SGE

	// These are for a frame.
	layout  layout
	staged  int        // how many of its bytes go to staging memory
	staging *mem.Block // of its whole chain, in the last request that uses it
	share   int        // how much of the link's share of staging memory that block takes

	// These are for the rest. A long operation is several requests, and the last has the operation.
	remoteAddr uint64
	remoteKey  uint32
	operation  transport.Operation
	pin        *pin // of the operation, if it needed one
	window     *window
}

// A layout says where the device finds a frame's bytes.
type layout uint8

const (
	inline   layout = iota // in the work request
	bare                   // in the views, with no trailer
	gathered               // in the views, and then in staging memory
	copied                 // all in staging memory
)

// holds reports whether anything has to wait for the request's completion.
func (r *request) holds() bool {
	return len(r.Views) > 0 || r.staging != nil || r.op != driver.OpSend
}

// needsLong reports whether the request is a frame that may not fit a short receive.
func (r *request) needsLong() bool {
	return r.op == driver.OpSend && len(r.Body)+mem.TotalLen(r.Views)+r.Kind.Overhead() > wire.ShortReceive
}

// dropViews forgets views whose references have been dealt with.
func (r *request) dropViews() {
	for i := range r.Views {
		r.Views[i].Block = nil
	}
	r.Views = r.Views[:0]
}

// A requestList is first in, first out.
type requestList struct{ head, tail *request }

func (l *requestList) push(r *request) {
	if l.head == nil {
		l.head = r
	} else {
		l.tail.next = r
	}
	l.tail = r
}

func (l *requestList) pop() *request {
	r := l.head
	if l.head, r.next = r.next, nil; l.head == nil {
		l.tail = nil
	}
	return r
}

var sharedRequests = sync.Pool{New: func() any { return new(request) }}

// maxSpareRequests is how many blank requests a send queue keeps to itself: two chains' worth.
const maxSpareRequests = 2 * chainFrames

// A requestCache keeps a send queue's blank requests, newest first.
type requestCache struct {
	first *request
	count int
}

func (c *requestCache) get() *request {
	r := c.first
	if r == nil {
		r, _ = sharedRequests.Get().(*request)
		return r
	}
	c.first, r.next = r.next, nil
	c.count--
	return r
}

// put takes a request that holds nothing any more.
func (c *requestCache) put(r *request) {
	r.Flags, r.Confirm, r.Fence, r.Control, r.HeaderLen = 0, false, false, wire.Control{}, 0
	r.Body, r.sges = r.Body[:0], r.sges[:0]
	if c.count == maxSpareRequests {
		sharedRequests.Put(r)
		return
	}
	c.first, r.next = r, c.first
	c.count++
}
