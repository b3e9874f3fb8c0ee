package bond

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A courier posts the jobs that are assigned to its rail, in order. It first gets what each lacks there: the
// peer's key, the queue pair to the peer's private domain, and a pin of the local memory.
type courier struct {
	rail        *rail
	waiting     queue[*job]
	stranded    []*job
	jobs, bytes int // that wait or are posted
	slices      int // the bulk ones among those jobs
	pinning     bool
	keys        map[uint32]peerKey // by exposure
}

// jobsRoute marks the operations that a courier posts, which a link passes back untouched.
var jobsRoute = wire.Route{Exposure: 1}

// A peerKey is one that has come, or that we have asked for.
type peerKey struct {
	value   uint32
	private bool // it works on the lane to the private domain
	known   bool
}

func (c *courier) take(j *job) {
	r := c.rail
	j.state, j.rail = assigned, r
	c.waiting.push(j)
	c.count(j, 1)
	r.due = true
	c.key(j) // so that the keys of several jobs are on their way at once
	r.bond.watchdog.arm()
}

func (c *courier) forget(j *job) { c.count(j, -1) }

func (c *courier) count(j *job, n int) {
	c.jobs += n
	c.bytes += n * j.size
	if j.op.Bulk() {
		c.slices += n
	}
}

// expectsKey reports whether the job's key has come, or been asked for.
func (c *courier) expectsKey(j *job) bool {
	route := &j.op.Route
	if route.Exposure == 0 || route.Rail == c.rail.id {
		return true
	}
	_, asked := c.keys[route.Exposure]
	return asked
}

// key asks for the job's key if need be.
func (c *courier) key(j *job) (_ peerKey, known bool) {
	route := &j.op.Route
	if route.Exposure == 0 || route.Rail == c.rail.id {
		return peerKey{j.op.Key, route.Private, true}, true
	}
	key, asked := c.keys[route.Exposure]
	if !asked {
		c.keep(route.Exposure, key)
		c.rail.control(wire.KindAskKey, wire.Control{ID: route.Exposure})
	}
	return key, key.known
}

func (c *courier) keep(exposure uint32, key peerKey) {
	if c.keys == nil {
		c.keys = map[uint32]peerKey{}
	}
	if c.keys[exposure] = key; len(c.keys) > maxKeys {
		c.rail.bond.violation("it does not end its keys")
	}
}

// receiveKey handles a Key, which may come unasked, or a ForgetKey.
func (c *courier) receiveKey(f *wire.Frame) error {
	switch c.rail.due = true; {
	case c.keys[f.ID].known != (f.Kind == wire.KindForgetKey):
		return outOfTurn(f)
	case f.Kind == wire.KindKey && f.Flags&wire.FlagRefused == 0:
		c.keep(f.ID, peerKey{f.Key, f.Offset != 0, true})
	default:
		delete(c.keys, f.ID)
		c.refuse(peersRefusal(f), func(j *job) bool { return j.op.Route.Exposure == f.ID })
	}
	return nil
}

func peersRefusal(f *wire.Frame) error {
	if len(f.Payload) == 0 {
		return errors.New("the peer has closed that memory")
	}
	return fmt.Errorf("the peer cannot open that memory: %s", wire.Reason(string(f.Payload)))
}

// refuse gives back the waiting jobs that this rail cannot carry.
func (c *courier) refuse(cause error, chosen func(*job) bool) {
	for range c.waiting.len() {
		j := c.waiting.pop()
		if !chosen(j) {
			c.waiting.push(j)
			continue
		}
		j.refusedBy, j.refusal = append(j.refusedBy, c.rail), fmt.Errorf("%w: %w", transport.ErrUnreachable, cause)
		c.forget(j)
		c.rail.bond.rails.takeBack(j)
	}
}

func (c *courier) post() {
	for c.waiting.len() > 0 && !c.pinning {
		j := c.waiting.at(0)
		key, known := c.key(j)
		if !known {
			return
		}
		lane, other := &c.rail.main, &c.rail.private.out
		if key.private {
			lane, other = c.rail.private.lane(), lane
		}
		if lane == nil || !j.op.Bulk() && other.posted.len() > 0 { // two queue pairs keep no order between them
			return
		}
		op := j.op
		op.Future, op.Key, op.Route = completion.Future{}, key.value, jobsRoute
		op.Local.Block.Ref(1)
		if !lane.parts.Remote.Post(op, j.pin.unwrap()) {
			op.Local.Block.Unref()
			c.pinLater(j)
			return
		}
		j.pin.used()
		j.state, j.pin = posted, nil
		lane.posted.push(c.waiting.pop())
	}
}

// pinLater leaves the job first in the queue, unless the rail is lost or the job is refused meanwhile.
func (c *courier) pinLater(j *job) {
	r, view := c.rail, j.op.Local
	p, err := r.beginPin()
	if err != nil {
		return
	}
	c.pinning = true
	view.Block.Ref(1)
	r.later(func() { err = p.fill(view, transport.Use{}, false) }, func() {
		defer view.Block.Unref()
		c.pinning = false
		var first *job
		if c.waiting.len() > 0 && sameView(c.waiting.at(0).op.Local, view) {
			first = c.waiting.at(0)
		}
		switch {
		case err != nil:
			c.refuse(err, func(j *job) bool { return j == first })
		case first != nil && first.pin == nil:
			first.pin = p
		default:
			p.Close()
		}
	})
}

func (c *courier) strand(j *job) { j.state, c.stranded = stranded, append(c.stranded, j) }

// giveBack frees the jobs that a lost rail has not posted.
func (c *courier) giveBack() {
	for c.waiting.len() > 0 {
		j := c.waiting.pop()
		c.forget(j)
		c.rail.bond.rails.takeBack(j)
	}
}

func sameView(a, b mem.View) bool {
	return a.Block == b.Block && mem.Addr(a.Data) == mem.Addr(b.Data) && len(a.Data) == len(b.Data)
}
