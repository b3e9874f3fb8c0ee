package bond

import (
	"context"
	"runtime/pprof"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// firstRail is the id of the rail that the handshake made. The client counts on from there.
const firstRail = 1

// The states of a rail. It is forgotten once it is freed at both ends.
//
//	railOpening --both probes--> railUp --> railLost --its queue pairs are gone--> railFreed
//	     \-------------------------------------^
type railState uint8

const (
	railOpening railState = iota
	railUp
	railLost
	railFreed
)

// A railLink is an *rc.Link, or a stand-in for one.
type railLink interface {
	Parts() transport.Parts
	Start(transport.Handler) error
	Registered(mem.View) bool
	CanBind(mem.View) bool
	Fenced() bool
	Sibling() (*rc.Link, error)
	NewPrivateDomain() (*rc.PrivateDomain, error)
}

// A rail is the connection's share of one pair of ports.
type rail struct {
	bond          *Bond
	id            uint32
	local, remote fabric.Candidate
	record        *record
	gbps          float64
	slicing       transport.Slicing

	state     railState
	cause     error // from railLost on
	upSince   time.Time
	announced bool // the peer knows of the rail
	peerFreed bool

	link     railLink // nil until it has been made
	main     lane
	courier  courier
	bindings bindings
	private  privateAccess
	receipts receipts
	pulse
	due bool // flush has work

	work   worker
	pins   sync.WaitGroup
	lanes  sync.WaitGroup // that have not been freed
	cancel context.CancelFunc
}

func (r *rail) path() rc.Path {
	path := r.bond.config.Path
	path.Local, path.Remote, path.SendLock = r.local, r.remote, &r.bond.mu
	if r.bond.config.Movable {
		path.Numbered, path.PortChanged = true, r.portChanged
	}
	return path
}

// adopt gives the rail its link, which the caller then starts.
func (r *rail) adopt(link railLink) {
	r.link = link
	r.main.init(r, link)
	r.slicing = r.main.parts.Remote.Slicing()
	r.gbps = max(fabric.Speed(r.local, r.remote), 1)
}

// start starts a link that the rail's worker has made, after adopt has given it to its lane under the send lock.
// Until then nobody else may abort the link, so start does that if the rail has been lost meanwhile.
func (r *rail) start(l *lane, link railLink, adopt func()) error {
	b := r.bond
	b.mu.Lock()
	adopt()
	b.mu.Unlock()
	err := link.Start(l)
	b.mu.Lock()
	defer b.mu.Unlock()
	l.started = true
	b.rails.publish()
	if err == nil && r.state >= railLost {
		err = r.cause
	}
	if err != nil {
		l.parts.Link.Abort(transport.Refused, err)
	}
	return err
}

// control queues a frame that is about this rail alone, and is lost with it.
func (r *rail) control(kind wire.Kind, control wire.Control) *transport.Frame {
	if r.state >= railLost {
		return new(transport.Frame)
	}
	r.due = true
	return transport.SendControl(r.main.parts.Link, kind, 0, control)
}

func (r *rail) refuse(kind wire.Kind, id uint32, cause error) {
	f := r.control(kind, wire.Control{ID: id})
	f.Flags, f.Body = wire.FlagRefused, append(f.Body, wire.Reason(cause.Error())...)
}

// sendAck answers the ping with this id, or else none.
func (r *rail) sendAck(ping uint32) {
	r.control(wire.KindAck, wire.Control{ID: ping, Offset: r.bond.intake.delivered.Load()})
}

// receive handles a frame about keys, or about the private domain.
func (r *rail) receive(f *wire.Frame) error {
	switch {
	case r.state >= railLost:
		return nil
	case f.Kind == wire.KindAskKey:
		r.bindings.ask(f.ID)
		return nil
	case f.Kind == wire.KindKey || f.Kind == wire.KindForgetKey:
		return r.courier.receiveKey(f)
	}
	return r.private.receive(f)
}

// flush posts what the rail can.
func (r *rail) flush() {
	if r.state < railLost && r.main.started {
		r.courier.post()
		r.main.parts.Link.Push(transport.Now)
		if r.private.ready {
			r.private.out.parts.Link.Push(transport.Now)
		}
	}
	r.due = false
}

// later runs slow on the rail's worker, and then finish under the send lock.
func (r *rail) later(slow, finish func()) {
	r.work.later(&r.bond.mu, func() {
		slow()
		r.bond.mu.Lock()
		defer r.bond.mu.Unlock()
		if finish(); !r.bond.finished {
			r.flush()
			r.bond.react()
		}
	})
}

// stop aborts the rail's links, takes its jobs back, and starts to free the rest.
func (r *rail) stop(sign transport.Certainty, cause error) {
	r.bond.replay.catchUp()
	r.state, r.cause, r.record.cause = railLost, cause, cause
	if r.cancel != nil {
		r.cancel()
	}
	if r.main.started {
		r.main.parts.Link.Abort(sign, cause)
	}
	if r.private.out.started {
		r.private.out.parts.Link.Abort(max(sign, transport.Silence), cause)
	}
	r.courier.giveBack()
	r.receipts.strand()
	r.bond.dropPins(r)
	go r.free()
}

func (r *rail) eachLane(visit func(*lane)) {
	for _, l := range [...]*lane{&r.main, &r.private.out} {
		if l.started {
			visit(l)
		}
	}
}

func (r *rail) free() {
	pprof.SetGoroutineLabels(pprof.WithLabels(context.Background(), pprof.Labels("verbena", "teardown")))
	r.work.wait() // it may be making a link
	r.lanes.Wait()
	fenced := r.private.close()
	r.eachLane(func(l *lane) { fenced = fenced && l.link.Fenced() })
	r.bond.railFreed(r, fenced)
}

func (r *rail) shrink() {
	r.eachLane(func(l *lane) {
		l.parts.Link.Shrink()
		l.posted.shrink()
	})
	r.courier.waiting.shrink()
	r.receipts.jobs.shrink()
}
