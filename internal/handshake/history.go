package handshake

import (
	"fmt"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

const (
	// slowFailure is how long an attempt must have taken for its path to be given a rest.
	slowFailure = probeTimeout / 2
	// A path rests for firstRest, and twice as long after each further failure, up to longestRest. That is also
	// how long a lower MTU is kept.
	firstRest, longestRest = 10 * time.Second, 10 * time.Minute
	// maxRecords bounds a History, whatever addresses servers name.
	maxRecords = 4096
)

// A History remembers the RDMA paths that a client has waited for in vain, so that later dials need not wait again.
// Its zero value is ready, and a nil one remembers nothing. It is safe for concurrent use.
type History struct {
	mu      sync.Mutex
	records map[route]record
}

// A route is a pair of addresses, whatever their place in a hello.
type route struct {
	device        string
	port          uint8
	local, remote driver.GID
	gidType       driver.GIDType
}

func routeOf(local, remote fabric.Candidate) route {
	return route{local.Device, local.Port, local.GID, remote.GID, local.GIDType}
}

// A record says that, until some time, a route is not worth trying or has a lower MTU.
type record struct {
	until time.Time
	mtu   int
	cause error // nil if the route works with that MTU
	rest  time.Duration
}

// advice gives the MTU to start with, which is 0 for the ports' own, or why the route is resting.
func (h *History) advice(r route) (mtu int, resting error) {
	if h == nil {
		return 0, nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	known := h.records[r]
	switch left := time.Until(known.until); {
	case left <= 0:
		return 0, nil
	case known.cause != nil:
		return 0, fmt.Errorf("an earlier dial failed, and none will try this path for %v: %w", left.Round(time.Second), known.cause)
	}
	return known.mtu, nil
}

// worked notes a route's success with an MTU that was stepped down to, or with 0.
func (h *History) worked(r route, mtu int) {
	h.update(r, func(known record) record {
		if mtu == 0 {
			return record{}
		} else if known.mtu == mtu && time.Until(known.until) > 0 {
			return known // it is not renewed, so that the full MTU gets another try
		}
		return record{until: time.Now().Add(longestRest), mtu: mtu}
	})
}

// failed rests a route. Dials that fail together count once.
func (h *History) failed(r route, cause error) {
	h.update(r, func(known record) record {
		if known.cause != nil && time.Until(known.until) > 0 {
			return known
		}
		rest := min(max(2*known.rest, firstRest), longestRest)
		return record{until: time.Now().Add(rest), cause: cause, rest: rest}
	})
}

func (h *History) update(r route, change func(record) record) {
	if h == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	next := change(h.records[r])
	if delete(h.records, r); next.until.IsZero() {
		return
	}
	if len(h.records) == 0 || len(h.records) == maxRecords {
		h.records = map[route]record{}
	}
	h.records[r] = next
}
