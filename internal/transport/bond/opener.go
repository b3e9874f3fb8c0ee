package bond

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// An opener makes the rails after the first. The client chooses them:
//
//	client                       server
//	RailOpen  ---------------->
//	          <----------------  RailAccept, or RailDown
//	probe     ================>
//	          <================  probe
//
// These frames travel on the carrier, since the socket may be on a NIC that has failed. So a connection has one
// rail standing by from the start, and makes the rest at its first bulk transfer.
type opener struct {
	bond   *Bond
	lastID uint32
	all    bool // rails are wanted
	timer  *time.Timer
	// accepts has the client's rails that wait for the server's answer.
	accepts map[uint32]*rc.Link
}

func (o *opener) wantAll() {
	b := o.bond
	if o.all || !b.config.Movable {
		return
	}
	if o.all = true; b.config.Client {
		o.plan()
	} else {
		b.replay.sendOwn(wire.KindRailWant, wire.Control{}, nil)
	}
}

// plan opens rails until every port at either end has one, on pairs that are not resting.
func (o *opener) plan() {
	b := o.bond
	if !b.config.Client || !b.config.Movable || b.stopping.Load() {
		return
	}
	pairs := fabric.PortPairs(b.config.Ours, b.config.Theirs)
	for len(b.rails.all) < maxRails && (o.all || o.live() < 2) {
		pair, ok := o.choose(pairs)
		if !ok {
			return
		}
		o.lastID = max(o.lastID, firstRail) + 1
		o.open(b.rails.add(b, o.lastID, b.config.Ours[pair.Client], b.config.Theirs[pair.Server]), pair)
	}
}

func (o *opener) live() (n int) {
	for _, r := range o.bond.rails.all {
		if r.state < railLost {
			n++
		}
	}
	return n
}

// choose takes the best pair among those that bring the most unused ports. It has plan called again when the
// first of those that rest may be tried.
func (o *opener) choose(pairs []fabric.Pair) (best fabric.Pair, ok bool) {
	b, most := o.bond, 0
	var soonest time.Duration
	for _, pair := range pairs {
		local, remote := b.config.Ours[pair.Client], b.config.Theirs[pair.Server]
		unused := 0
		if !slices.ContainsFunc(b.rails.all, func(r *rail) bool { return r.state < railLost && r.local.SamePort(local) }) {
			unused++
		}
		if !slices.ContainsFunc(b.rails.all, func(r *rail) bool { return r.state < railLost && r.remote.SamePort(remote) }) {
			unused++
		}
		switch record := b.rails.findRecord(local, remote); {
		case unused == 0 || record != nil && record.rail != nil:
		case record != nil && time.Until(record.restUntil) > 0:
			if rest := max(time.Until(record.restUntil), 1); soonest == 0 || rest < soonest {
				soonest = rest
			}
		case unused > most:
			best, most = pair, unused
		}
	}
	if most == 0 && soonest > 0 {
		o.stop()
		o.timer = time.AfterFunc(soonest, func() {
			b.mu.Lock()
			defer b.mu.Unlock()
			o.plan()
		})
	}
	return best, most > 0
}

func (o *opener) stop() {
	if o.timer != nil {
		o.timer.Stop()
	}
}

// rest keeps a lost rail's pair from being tried for a while. Only a rail that has lasted clears its pair's
// failures, so one that flaps rests longer and longer.
func (o *opener) rest(r *rail) {
	record, period, most := r.record, o.bond.watchdog.period, maxFruitlessRestShift
	if record.everUp {
		most = maxRestShift
	}
	if !r.upSince.IsZero() && time.Since(r.upSince) > period<<maxRestShift {
		record.failures = 0
	}
	record.restUntil = time.Now().Add(period << min(record.failures, most))
	record.failures++
	delete(o.accepts, r.id)
}

func (o *opener) open(r *rail, pair fabric.Pair) {
	var link *rc.Link
	o.step(r, func(context.Context) (err error) {
		link, err = r.makeLink()
		return err
	}, func() {
		if o.accepts == nil {
			o.accepts = map[uint32]*rc.Link{}
		}
		r.announced, o.accepts[r.id] = true, link
		control := wire.Control{ID: r.id, Offset: uint64(pair.Client), Length: uint64(pair.Server)}
		o.bond.replay.sendOwn(wire.KindRailOpen, control, r.describe(link))
	})
}

func (r *rail) describe(link *rc.Link) []byte {
	return (&wire.RailEnd{Attach: *link.Attach(), Address: r.local}).Append(nil)
}

// step runs slow on the rail's worker, and then next, unless slow fails or the rail is lost.
func (o *opener) step(r *rail, slow func(context.Context) error, next func()) {
	b := o.bond
	limit := b.config.PeerTimeout / 4
	ctx, cancel := context.WithTimeoutCause(context.Background(), limit,
		wire.Timeout("no probe has crossed within "+limit.String(), syscall.ETIMEDOUT))
	r.cancel = cancel
	var err error
	r.later(func() { err = slow(ctx) }, func() {
		if cancel(); err != nil {
			b.lose(r, transport.Refused, err)
		} else if r.state < railLost {
			next()
		}
	})
}

// makeLink makes and starts the rail's main link, at the address that its port has now.
func (r *rail) makeLink() (*rc.Link, error) {
	b := r.bond
	present, err := b.config.Survey()
	if err != nil {
		return nil, err
	}
	local, ok := fabric.Current(present, r.local, r.remote)
	if !ok {
		return nil, fmt.Errorf("port %s:%d is down or has no address: %w", r.local.Device, r.local.Port, syscall.ENETDOWN)
	}
	path := r.path()
	path.Local = local
	link, err := b.config.Shard.NewLink(path)
	if err != nil {
		return nil, err
	}
	return link, r.start(&r.main, link, func() {
		r.local = local
		r.adopt(link)
	})
}

// connect refuses a rail that could not carry every operation which the first one can.
func (o *opener) connect(link *rc.Link, theirs *wire.RailEnd) error {
	link.Retarget(theirs.Address)
	if err := link.Connect(&theirs.Attach); err != nil {
		return err
	}
	b := o.bond
	b.mu.Lock()
	defer b.mu.Unlock()
	if has, needs := link.Parts().Remote.Abilities(), b.abilities(); needs.Reads && !has.Reads || needs.Atomics && !has.Atomics {
		return fmt.Errorf("its NICs lack the reads or the atomic operations that the first rail has: %w", errors.ErrUnsupported)
	}
	return nil
}

// receive handles a numbered frame of the bond's own.
func (o *opener) receive(f *wire.Frame) error {
	b := o.bond
	r := b.rails.byID(f.ID)
	switch client := b.config.Client; {
	case b.stopping.Load():
	case f.Kind == wire.KindRailWant && client:
		o.wantAll()
	case f.Kind == wire.KindRailOpen && !client:
		return o.accept(f)
	case f.Kind == wire.KindRailAccept && client && r != nil && r.state >= railLost:
	case f.Kind == wire.KindRailAccept && o.accepts[f.ID] != nil:
		return o.join(r, f)
	case f.Kind == wire.KindRailDown && r != nil && r.announced && !r.peerFreed:
		r.peerFreed = true
		b.lose(r, transport.Silence, fmt.Errorf("at the peer: %s", wire.Reason(string(f.Payload))))
	default:
		return outOfTurn(f)
	}
	return nil
}

func (o *opener) accept(f *wire.Frame) error {
	b := o.bond
	theirs, err := wire.ParseRailEnd(f.Payload)
	if err != nil {
		return err
	}
	if f.ID <= firstRail || b.rails.byID(f.ID) != nil || len(b.rails.all) >= maxRails || f.Offset >= uint64(len(b.config.Theirs)) ||
		f.Length >= uint64(len(b.config.Ours)) || !theirs.Address.SamePort(b.config.Theirs[f.Offset]) {
		return outOfTurn(f)
	}
	r := b.rails.add(b, f.ID, b.config.Ours[f.Length], theirs.Address)
	r.announced = true
	var link *rc.Link
	o.step(r, func(context.Context) (err error) {
		if link, err = r.makeLink(); err != nil {
			return err
		}
		return o.connect(link, theirs)
	}, func() {
		b.replay.sendOwn(wire.KindRailAccept, wire.Control{ID: r.id}, r.describe(link))
		o.step(r, func(ctx context.Context) error {
			if err := link.AwaitProbe(ctx); err != nil {
				return err
			}
			return link.Probe(ctx)
		}, func() { b.bringUp(r) })
	})
	return nil
}

func (o *opener) join(r *rail, f *wire.Frame) error {
	link := o.accepts[r.id]
	delete(o.accepts, r.id)
	theirs, err := wire.ParseRailEnd(f.Payload)
	if err != nil {
		return err
	}
	o.step(r, func(ctx context.Context) error {
		if err := o.connect(link, theirs); err != nil {
			return err
		}
		return link.Probe(ctx)
	}, func() { o.bond.bringUp(r) })
	return nil
}

// announceDown tells the peer that nothing of its own can land on a rail any more.
func (o *opener) announceDown(r *rail) {
	if r.announced {
		o.bond.replay.sendOwn(wire.KindRailDown, wire.Control{ID: r.id}, []byte(wire.Reason(r.cause.Error())))
	} else {
		r.peerFreed = true
	}
}
