package main

import (
	"fmt"
)

// The supervisor writes commands to a worker's standard input, and reads a report for each from its
// standard output, as JSON. A report of a lost connection can come at any time.

type verb string

const (
	verbMeet    verb = "meet"    // learn the peers, and send traffic
	verbPause   verb = "pause"   // finish the connections that this worker dialled
	verbMeasure verb = "measure" // check for growth, once all have paused
	verbCount   verb = "count"
	verbExit    verb = "exit"
)

type command struct {
	Verb  verb
	Peers []peer
}

type peer struct {
	Worker            int
	Messages, Streams string // addresses
}

type report struct {
	Self   peer
	Counts counts
	Usage  usage
	Loss   *loss
}

// A loss is a connection or dial that failed, which only the peer's death excuses.
type loss struct {
	Peer  int // 0 if it had not said
	Error string
}

// counts are of what a worker's own connections sent and then verified.
type counts struct{ Messages, Bytes, OneSided, Connections, Cancellations int64 }

func (c *counts) add(more counts) {
	c.Messages += more.Messages
	c.Bytes += more.Bytes
	c.OneSided += more.OneSided
	c.Connections += more.Connections
	c.Cancellations += more.Cancellations
}

func (c counts) String() string {
	return fmt.Sprintf("%d messages, %d MiB, %d one-sided operations, %d connections, %d cancellations",
		c.Messages, c.Bytes>>20, c.OneSided, c.Connections, c.Cancellations)
}
