// Package bench has the workloads that the verbena command, the Go benchmarks and the runner of the
// speed targets share. They use only the library's exported API.
//
// A client describes a [Job] to a server over a TCP connection, which carries only control. Both
// open a new endpoint, connect, and run passes of the work. Every message holds its sequence number
// at both ends, the receiver checks them, and a pass is over when the receiver has answered its
// last message. [Job.Hollow] is the one exception to those checks.
package bench

import (
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/units"
)

// Work is what a job does on each of its connections.
type Work string

// The kinds of work.
const (
	RoundTrip Work = "round-trip" // one message in flight, which the server echoes
	OneWay    Work = "one-way"    // one Send and one Recv for each message
	Batched   Work = "batched"    // one way, through the batch calls
	OwnMemory Work = "own-memory" // one way, from memory that the sender mapped itself
	Read      Work = "read"       // one-sided
	Write     Work = "write"      // one-sided
	Scatter   Work = "scatter"    // one Post of many reads from scattered blocks, and a wait for them all
	Blocks    Work = "blocks"     // reads of scattered pages by prepared block lists; a message is one block
)

// Via is the API that carries a job.
type Via string

// The APIs. Stream and TCP can do RoundTrip and OneWay.
const (
	Messages Via = "messages" // channel.Conn
	Stream   Via = "stream"   // Verbena's net.Conn
	TCP      Via = "go-tcp"   // package net, without Verbena
)

// Bounds on a job, which also keep a client from exhausting a server.
const (
	MinSize  = stampSize
	MaxSize  = 1 << 30
	MaxConns = 16384
	maxBytes = 1 << 31 // of one message on every connection
	maxProcs = 1024
	maxRate  = 1_000_000
)

// Settings are those of an endpoint. What is unset is left to the environment and the defaults.
type Settings struct {
	Transport    string         `json:"transport,omitempty"`
	Device       string         `json:"device,omitempty"` // each end has its own
	Spin         *time.Duration `json:"spin_ns,omitempty"`
	BusyPoll     bool           `json:"busy_poll,omitempty"`
	TrafficClass uint8          `json:"traffic_class,omitempty"`
	ServiceLevel uint8          `json:"service_level,omitempty"`
	// Hooks are for the doctor and for tests, and each end has its own. No benchmark sets them.
	Hooks *hooks.Set `json:"-"`
}

// A Job is one workload. All of it applies to both processes.
type Job struct {
	Work     Work     `json:"work"`
	Via      Via      `json:"via"`
	Size     int      `json:"size"`
	Conns    int      `json:"conns"`
	Idle     int      `json:"idle,omitempty"`  // further connections, which carry one message and then rest
	Busy     bool     `json:"busy,omitempty"`  // run a CPU-bound goroutine for each processor
	Procs    int      `json:"procs,omitempty"` // GOMAXPROCS; 0 leaves it alone
	Settings Settings `json:"settings"`
	// Rate, if not 0, is how many round trips begin each second on the job's one connection. They
	// are evenly spaced, and none waits for the reply to another.
	Rate int `json:"rate,omitempty"`
	// Hollow is for the modelled NIC, whose reads and writes move no bytes. What they bring is then
	// not checked, and a message over 64 KiB, which travels by reads, is checked by its length and
	// by a sequence number in its header. Other messages are checked as always.
	Hollow bool `json:"hollow,omitempty"`
	// EveryByte has the sender of one-way messages write all of each, and the receiver check all of it.
	EveryByte bool `json:"every_byte,omitempty"`
	// Apart has the client make each idle connection from a new process, as by Spawn.
	Apart bool `json:"apart,omitempty"`
}

// largestFrame is the longest message that travels without a one-sided operation.
const largestFrame = 64 << 10

// stampsHeader reports whether a message of that size has its number in its header.
func (j Job) stampsHeader(size int) bool { return j.Hollow && size > largestFrame }

// memory is the least that one end needs for one connection, in bytes.
func (j Job) memory() int64 {
	switch j.Work {
	case Scatter:
		return int64(j.Size) * scatterBlocks
	case Blocks:
		return int64(j.Size) * int64(j.listedPages())
	}
	return int64(j.Size)
}

func (j Job) String() string {
	return fmt.Sprintf("%s of %s via %s", j.Work, units.Size(j.Size), j.Via)
}

// Validate says why a job cannot run.
func (j Job) Validate() error {
	switch {
	case !j.supported():
		return fmt.Errorf("cannot do the work %.32q via %.32q", j.Work, j.Via)
	case j.Size < MinSize || j.Size > MaxSize:
		return fmt.Errorf("a message of %d bytes is outside the range from %s, which holds its sequence number, to %s",
			j.Size, units.Size(MinSize), units.Size(MaxSize))
	case j.Conns < 0 || j.Idle < 0 || j.Conns > MaxConns-j.Idle:
		return fmt.Errorf("%d active and %d idle connections are outside the range from 0 to %d in all", j.Conns, j.Idle, MaxConns)
	case j.Work == Blocks && j.memory()*int64(j.Conns) > maxBytes:
		return fmt.Errorf("%d pages of %s on each of %d connections are over the limit of %d GiB in all",
			j.listedPages(), units.Size(j.Size), j.Conns, maxBytes>>30)
	case j.memory()*int64(j.Conns) > maxBytes:
		return fmt.Errorf("%s on each of %d connections is over the limit of %d GiB in all", units.Size(j.Size), j.Conns, maxBytes>>30)
	case j.Procs < 0 || j.Procs > maxProcs:
		return fmt.Errorf("GOMAXPROCS of %d is outside the range from 1 to %d", j.Procs, maxProcs)
	case j.Rate < 0 || j.Rate > maxRate:
		return fmt.Errorf("a rate of %d a second is outside the range from 1 to %d", j.Rate, maxRate)
	case j.Rate > 0 && (j.Work != RoundTrip || j.Conns != 1):
		return errors.New("a rate is only for round trips on one connection")
	case j.Hollow && (j.Via != Messages || j.Work == Batched && j.stampsHeader(j.Size)):
		return fmt.Errorf("%v cannot be hollow, since it has no header to hold a number", j)
	case j.EveryByte && (j.Work != OneWay || j.Hollow || j.Size%stampSize != 0):
		return fmt.Errorf("every byte is checked only in one-way messages that are not hollow, of a multiple of %d bytes", stampSize)
	}
	return nil
}

func (j Job) supported() bool {
	switch j.Work {
	case RoundTrip, OneWay:
		return j.Via == Messages || j.Via == Stream || j.Via == TCP
	case Batched, OwnMemory, Read, Write, Scatter, Blocks:
		return j.Via == Messages
	}
	return false
}

// greeting is the job of an idle connection, which it does once.
func (j Job) greeting() Job { return Job{Work: RoundTrip, Via: j.Via, Size: 64} }

// A Limit ends a pass. Exactly one field is set.
type Limit struct {
	Count    int // of messages, over all connections
	Duration time.Duration
}

// A Result describes one pass.
type Result struct {
	Messages int64 // or round trips, or one-sided operations
	Bytes    int64 // in one direction
	Elapsed  time.Duration
	Latency  *Histogram // of round trips that follow one another; otherwise nil
	Lateness *Histogram // of the requests of a job with a Rate; otherwise nil
	// Client and Server are what each process used during the pass.
	Client, Server Usage
}

// Rate is in messages per second.
func (r Result) Rate() float64 { return float64(r.Messages) / r.Elapsed.Seconds() }

// Bandwidth is in bytes per second.
func (r Result) Bandwidth() float64 { return float64(r.Bytes) / r.Elapsed.Seconds() }

// CPU is the processor time of both ends for one message, in nanoseconds.
func (r Result) CPU() float64 { return r.Per(int64(r.Client.CPU + r.Server.CPU)) }

// Per divides a count by the number of messages.
func (r Result) Per(count int64) float64 { return float64(count) / float64(r.Messages) }
