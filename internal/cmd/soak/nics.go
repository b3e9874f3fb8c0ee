package main

import (
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/hooks"
)

// playedPeerTimeout has a silent rail given up, and tried again, well within an outage.
const playedPeerTimeout = 8 * time.Second

// descriptorsPerNIC is what a played NIC holds while it is open on two reactors.
const descriptorsPerNIC = 16

// A railed is a connection or a stream.
type railed interface{ Choice() channel.Choice }

// nics are a worker's played NICs, if it has any, and the connections that it has dialled.
type nics struct {
	boards []*soft.Faults

	dialling  sync.RWMutex // each dial shares it, and it is held from verbHold to verbMeet
	held      bool
	mu        sync.Mutex
	unsettled bool
	peerOf    map[railed]int
}

func (n *nics) play(count, worker int, config *channel.Config) {
	for range count {
		n.boards = append(n.boards, new(soft.Faults))
	}
	*hooks.Of(config) = hooks.Set{RDMA: soft.NewHost(n.boards...), Host: strconv.Itoa(worker)}
	config.PeerTimeout = playedPeerTimeout
}

// apply gives the NICs the faults that name this worker, heals the others, and lets dials go on.
func (n *nics) apply(worker int, c command) {
	for i, board := range n.boards {
		has := func(kind faultKind) bool { return slices.Contains(c.Faults, fault{worker, i, kind}) }
		switch {
		case has(linkCut):
			board.CutLink()
		case has(portDown):
			board.PortDown()
		case has(deviceRemoved):
			board.RemoveDevice()
		default:
			board.RestoreDevice()
			board.PortUp()
			board.RestoreLink()
		}
	}
	n.mu.Lock()
	n.unsettled = c.Unsettled
	n.mu.Unlock()
	if n.held {
		n.held = false
		n.dialling.Unlock()
	}
}

// dial makes the session's connection, which hold looks after until the session ends. One that is made during an
// outage may never learn of some NICs, so it does not last.
func dial[C any](s *session, connect func() (C, error)) (C, error) {
	n := &s.nics
	n.dialling.RLock()
	defer n.dialling.RUnlock()
	c, err := connect()
	if err != nil {
		return c, err
	}
	s.progress(counts{Connections: 1})
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.peerOf == nil {
		n.peerOf = map[railed]int{}
	}
	s.conn, _ = any(c).(railed)
	if n.peerOf[s.conn] = s.peer.Worker; n.unsettled && time.Until(s.end) > calm {
		s.end = time.Now().Add(calm)
	}
	return c, nil
}

func (n *nics) forget(c railed) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.peerOf, c)
}

// hold stops dials, and waits until each connection has a second rail, as it must when no NIC is failing. It says
// how many of the faults, from the first on, they would all survive.
func (n *nics) hold(worker int, faults []fault, limit time.Duration) (survives int, err error) {
	n.dialling.Lock()
	n.held = true
	for deadline := time.Now().Add(limit); ; time.Sleep(5 * time.Millisecond) {
		if survives, err = n.survey(worker, faults); err == nil || time.Now().After(deadline) {
			return survives, err
		}
	}
}

func (n *nics) survey(worker int, faults []fault) (survives int, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	survives = len(faults)
	for c, peer := range n.peerOf {
		rails := c.Choice().Rails
		up := slices.DeleteFunc(slices.Clone(rails), func(r channel.Rail) bool { return !r.Up })
		if len(up) < 2 {
			return 0, fmt.Errorf("a connection to process %d has no second rail: %+v", peer, rails)
		}
		survives = min(survives, tolerated(up, worker, peer, faults))
	}
	return survives, nil
}

// tolerated counts the faults, from the first on, that leave one of the rails from a worker to its peer.
func tolerated(rails []channel.Rail, worker, peer int, faults []fault) int {
	rails = slices.Clone(rails)
	for i, f := range faults {
		port := fmt.Sprintf("soft%d:1", f.NIC)
		rails = slices.DeleteFunc(rails, func(r channel.Rail) bool {
			return f.Worker == worker && r.Local == port || f.Worker == peer && r.Remote == port
		})
		if len(rails) == 0 {
			return i
		}
	}
	return len(faults)
}
