package bond

import (
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/socket"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/reactor"
)

// Config describes a bond.
type Config struct {
	Shard   *rc.Shard
	Reactor *reactor.Reactor
	// Path is that of the first rail.
	Path rc.Path
	// Movable says that the connection may have further rails, and so keeps its frames until they are confirmed.
	Movable bool
	// Client says that this end chooses the rails.
	Client bool
	// Ours and Theirs are the candidates of the two hellos, and Survey lists ours as they are now.
	Ours, Theirs []fabric.Candidate
	Survey       func() ([]fabric.Candidate, error)
	PeerTimeout  time.Duration
	// Changed is called under the send lock when a rail comes up, or is lost and the connection goes on.
	Changed func(RailStatus)
	// Report is told of each failure to free something. It may not block.
	Report func(error)
}

// A Bond is one connection's rails. The handshake takes its first link through Connect and Probe.
//
// From Start on, it ends only when its last rail is lost, or by Abort.
type Bond struct {
	mu          sync.Mutex // the send lock
	config      Config
	handler     transport.Handler
	first       *rc.Link
	firstRemote transport.Remote
	// direct is the only link, for as long as calls go straight to it.
	direct transport.Link

	rails    railSet
	ordered  sequencer
	replay   replay
	intake   intake
	bulk     spreader
	exposed  exposures
	opener   opener
	watchdog watchdog
	memory   memory
	lifeline socket.Lifeline

	stopping   atomic.Bool
	abandonErr error // for operations, once the handler has been told of the end
	finished   bool  // every rail is gone
}

// New makes the first rail's queue pair. The caller must call Start.
func New(config Config) (*Bond, error) {
	b := newBond(config)
	r := b.rails.add(b, firstRail, config.Path.Local, config.Path.Remote)
	link, err := config.Shard.NewLink(r.path())
	if err != nil {
		return nil, err
	}
	b.first = link
	b.begin(r, link)
	return b, nil
}

func newBond(config Config) *Bond {
	b := &Bond{config: config}
	b.ordered.bond, b.replay.bond, b.intake.bond, b.bulk.bond, b.exposed.bond = b, b, b, b, b
	b.opener.bond, b.watchdog.bond, b.watchdog.period = b, b, config.PeerTimeout/patiences
	return b
}

// begin makes r the carrier.
func (b *Bond) begin(r *rail, link railLink) {
	r.adopt(link)
	r.state, r.record.everUp = railUp, true
	b.rails.carrier, b.intake.from, r.main.started = r, r, true
	b.rails.publish()
	b.firstRemote = r.main.parts.Remote
	b.memory.current.Store(&r.main.parts)
	if !b.config.Movable {
		b.direct = r.main.parts.Link
	}
}

// First is the link that the handshake connects and probes.
func (b *Bond) First() *rc.Link { return b.first }

// Parts is the bond as the protocol sees it.
func (b *Bond) Parts() transport.Parts {
	parts := *b.memory.current.Load()
	parts.Link, parts.Remote, parts.SendLock = (*link)(b), (*remote)(b), &b.mu
	if b.config.Movable {
		parts.Memory = &b.memory
		parts.Limits.Window = rc.WindowOver(parts.Limits.Window, fabric.CountPorts(b.config.Ours))
	}
	return parts
}

// Start has the bond call handler, which ends it with Abort even if Start fails.
func (b *Bond) Start(handler transport.Handler) error {
	b.handler = handler
	r := b.rails.carrier
	return r.link.Start(&r.main)
}

// TakeSocket gives the bond the handshake's connection, even if it fails, and has it make its standby rail.
func (b *Bond) TakeSocket(conn net.Conn) error {
	// The socket may run over a cable that fails. It must then stay idle, or it would time out or be reset.
	// Through a proxy it cannot, and the lifeline overlooks a timeout.
	if tcp, ok := conn.(interface{ SetKeepAlive(bool) error }); ok && b.config.Movable {
		_ = tcp.SetKeepAlive(false) // a socket that refuses has failed, and the lifeline will say so
	}
	err := b.lifeline.Watch(conn, b.config.Reactor, func() { b.abort(transport.Departed, transport.ErrPeerLost) })
	b.mu.Lock()
	defer b.mu.Unlock()
	b.opener.plan()
	return err
}

// abort may be called under any lock or none. Each link's teardown then loses its rail.
func (b *Bond) abort(sign transport.Certainty, cause error) {
	b.stopping.Store(true)
	b.rails.abortLinks(sign, cause)
}

func (b *Bond) violation(what string) { b.abort(transport.Definite, wire.Violation(what)) }

// mistakes are the statuses of a request that one of the two ends got wrong. A failing NIC may give any other.
var mistakes = []driver.Status{
	driver.StatusLocalLength, driver.StatusLocalOperation, driver.StatusLocalProtection, driver.StatusWindowBind,
	driver.StatusLocalAccess, driver.StatusRemoteInvalidRequest, driver.StatusRemoteAccess,
}

// fatal reports whether a failure is no fault of its path, so that it would happen on any rail.
func fatal(cause error) bool {
	if failed, ok := errors.AsType[*driver.CompletionError](cause); ok && failed.Status != driver.StatusFlushed {
		return slices.Contains(mistakes, failed.Status)
	}
	if event, ok := errors.AsType[*driver.EventError](cause); ok {
		return event.Type == driver.EventQPAccessError || event.Type == driver.EventQPRequestError
	}
	return errors.Is(cause, wire.ErrProtocol)
}

// lose stops a rail for good. If that was the carrier, the frames move to another, or else the bond ends.
func (b *Bond) lose(r *rail, sign transport.Certainty, cause error) {
	if fatal(cause) {
		b.abort(transport.Definite, cause)
	}
	if r.state >= railLost {
		return
	}
	wasUp := r.state == railUp
	r.stop(sign, cause)
	if r == b.rails.carrier {
		b.moveCarrier(sign, cause)
	}
	if r != b.rails.carrier && r.main.started { // only the connection's own end is worth waiting for a symptom's cause
		r.main.parts.Link.Abort(transport.Silence, cause)
	}
	if b.stopping.Load() {
		for _, other := range slices.Clone(b.rails.all) {
			b.lose(other, transport.Silence, cause)
		}
		return
	}
	b.opener.rest(r)
	if wasUp {
		b.rails.past.Failovers++
		b.config.Changed(r.record.status())
	}
	b.opener.plan()
}

func (b *Bond) moveCarrier(sign transport.Certainty, cause error) {
	next := b.rails.nextCarrier()
	if next == nil || b.stopping.Load() {
		b.abort(sign, cause)
		return
	}
	b.rails.carrier = next
	b.memory.current.Store(&next.main.parts)
	b.handler.Moved(next.main.parts.Queue)
	b.replay.resume()
}

// bringUp notes that a new rail has proved its path.
func (b *Bond) bringUp(r *rail) {
	if r.state != railOpening {
		return
	}
	r.state, r.record.everUp, r.upSince = railUp, true, time.Now()
	r.record.cause = nil
	b.config.Changed(r.record.status())
}

// react does whatever an event on a rail has made due. It reports operations to the handler, so its caller
// does not hold the receive lock.
func (b *Bond) react() {
	if b.direct == nil {
		b.rails.releaseStranded()
		b.bulk.retire()
		b.ordered.retire()
		b.flow(transport.Soon)
	}
	b.handler.Progress()
}

// flow posts what may leave, and reports whether the caller should poll.
func (b *Bond) flow(urgency transport.Urgency) (poll bool) {
	if b.stopping.Load() {
		return false
	}
	b.bulk.assign()
	b.ordered.advance()
	for _, r := range b.rails.all {
		if r.due {
			r.flush()
		}
	}
	return b.rails.carrier.main.parts.Link.Push(urgency)
}

// end tells the handler, under no lock, that the last frame has arrived.
func (b *Bond) end(cause error) (abandonErr error) {
	abandonErr = b.handler.Ended(cause)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.abandonErr = abandonErr
	return abandonErr
}

// railFreed is called under no lock, once nothing is left of a lost rail on this host.
func (b *Bond) railFreed(r *rail, fenced bool) {
	b.mu.Lock()
	if !fenced {
		b.abort(transport.Definite, errors.New("a queue pair could not be destroyed"))
	}
	r.state = railFreed
	r.bindings.dropAll()
	if !b.stopping.Load() {
		b.opener.announceDown(r)
		b.react()
	}
	last := b.rails.allFreed()
	b.mu.Unlock()
	if last {
		b.finish()
	}
}

// finish runs once, since no rail is added to a bond whose carrier is lost.
func (b *Bond) finish() {
	if b.config.Movable {
		_ = b.end(b.rails.carrier.cause) // abandon has it
	}
	b.config.Report(b.lifeline.Close())
	b.mu.Lock()
	b.finished = true
	b.opener.stop()
	b.watchdog.stop()
	b.abandon()
	b.exposed.dropAll()
	b.mu.Unlock()
	b.handler.Freed()
}

// abandon fails the operations, and drops the frames, that are left when every rail is gone.
func (b *Bond) abandon() {
	b.ordered.abandon(b.abandonErr)
	b.bulk.abandon(b.abandonErr)
	b.replay.dropAll()
}
