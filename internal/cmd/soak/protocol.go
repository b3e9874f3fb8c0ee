package main

import (
	"fmt"
)

// The supervisor writes commands to a worker's standard input, and reads a report for each from its
// standard output, as JSON. A report of a lost connection can come at any time.

type verb string

const (
	verbMeet    verb = "meet"    // learn the peers and the faults, and send traffic
	verbHold    verb = "hold"    // dial nothing until verbMeet, and say how many of the faults are safe
	verbPause   verb = "pause"   // finish the connections that this worker dialled
	verbMeasure verb = "measure" // check for growth, once all have paused
	verbCount   verb = "count"
	verbExit    verb = "exit"
)

type command struct {
	Verb      verb
	Peers     []peer
	Faults    []fault
	Unsettled bool // NICs are failing, or just were
}

type faultKind string

const (
	linkCut       faultKind = "cut"
	portDown      faultKind = "down"
	deviceRemoved faultKind = "removed"
)

// A fault is the state of one played NIC.
type fault struct {
	Worker, NIC int
	Kind        faultKind
}

type peer struct {
	Worker                   int
	Messages, Streams, Calls string // addresses
}

type report struct {
	Self     peer
	Counts   counts
	Usage    usage
	Loss     *loss
	Survives int // the answer to verbHold
}

// A loss is a connection or dial that failed, which only the peer's death excuses.
type loss struct {
	Peer  int // 0 if it had not said
	Error string
}

// counts are of what a worker's own connections sent and then verified. Failovers are of all its connections.
type counts struct{ Messages, Bytes, OneSided, BlockLists, Calls, CallStreams, Connections, Cancellations, Failovers int64 }

func (c *counts) add(more counts) {
	c.Messages += more.Messages
	c.Bytes += more.Bytes
	c.OneSided += more.OneSided
	c.BlockLists += more.BlockLists
	c.Calls += more.Calls
	c.CallStreams += more.CallStreams
	c.Failovers += more.Failovers
	c.Connections += more.Connections
	c.Cancellations += more.Cancellations
}

func (c counts) String() string {
	return fmt.Sprintf("%d messages, %d MiB, %d one-sided operations, %d block lists, %d calls, %d streams of rpc, %d connections, %d cancellations, %d failovers",
		c.Messages, c.Bytes>>20, c.OneSided, c.BlockLists, c.Calls, c.CallStreams, c.Connections, c.Cancellations, c.Failovers)
}
