package bond

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A world is two bonds on played rails, and checks their promises. End 0 reaches end 1's memory. It runs in a
// synctest bubble, so that the bonds' own goroutines settle after each event.
type world struct {
	ends    [2]*playedSession
	links   [][2]*playedLink // by rail, and then by end
	regions [2]*mem.Region
	views   [2]mem.View
	exposed transport.Exposure

	sent, received [2]uint32 // messages, by their sender
	words          int       // of memory that steps have taken
	onMessage      map[uint32]func()
	atEnd          []func()
	faults         []string
}

const (
	wordSize       = 8
	payload, reuse = 1, 2 // what a word holds
)

func newWorld(rails int) *world {
	w := &world{links: make([][2]*playedLink, rails), onMessage: map[uint32]func(){}}
	for end := range w.ends {
		b := newBond(Config{Movable: true, PeerTimeout: time.Hour, Changed: func(RailStatus) {}, Report: func(error) {}})
		b.opener.all = true
		s := &playedSession{bond: b, completed: map[uint64]func(*transport.Operation, error){}}
		s.received = func(id uint32) { w.receive(1-end, id) }
		for i := range rails {
			port := fabric.Candidate{Device: "nic", Port: uint8(i)}
			link, r := &playedLink{mu: &b.mu, broke: w.fault}, b.rails.add(b, uint32(firstRail+i), port, port)
			if w.links[i][end] = link; i == 0 {
				b.begin(r, link)
				_ = b.Start(s)
				continue
			}
			_ = r.start(&r.main, link, func() { r.adopt(link) })
			r.announced = true
			b.bringUp(r)
		}
		s.parts, w.ends[end] = b.Parts(), s
		w.regions[end], _ = mem.NewRegion(make([]byte, 32*wordSize), driver.AccessLocalWrite)
		whole, _ := w.regions[end].Cut(0, 32*wordSize)
		w.views[end] = whole.Take("test")
	}
	for _, pair := range w.links {
		pair[0].peer, pair[1].peer = pair[1], pair[0]
	}
	w.ends[1].locked(func() {
		w.exposed = w.ends[1].parts.Remote.Expose(w.views[1], transport.Use{Rights: driver.AccessRemoteRead}, nil)
	})
	return w
}

func (w *world) fault(what string) { w.faults = append(w.faults, what) }

func (w *world) require(ok bool, what string) {
	if !ok {
		w.fault(what)
	}
}

func (w *world) word(end, i int) []byte { return w.views[end].Data[i*wordSize:][:wordSize] }

func (w *world) value(end, i int) uint64 { return binary.NativeEndian.Uint64(w.word(end, i)) }

func (w *world) set(end, i int, value uint64) { binary.NativeEndian.PutUint64(w.word(end, i), value) }

// reuseWord is what an application does once it has learnt that a word has arrived.
func (w *world) reuseWord(end, i int) {
	w.require(w.value(end, i) == payload, "the data was not there when it was said to be")
	w.set(end, i, reuse)
	w.atEnd = append(w.atEnd, func() { w.require(w.value(end, i) == reuse, "a late byte has landed") })
}

func (w *world) send(from int) (id uint32) {
	w.sent[from]++
	w.ends[from].locked(func() {
		transport.SendControl(w.ends[from].parts.Link, wire.KindAnnounce, 0, wire.Control{ID: w.sent[from]})
	})
	return w.sent[from]
}

func (w *world) receive(from int, id uint32) {
	w.received[from]++
	w.require(id == w.received[from], fmt.Sprintf("message %d came in place of %d", id, w.received[from]))
	if act := w.onMessage[id]; act != nil && from == 0 {
		act()
	}
}

// post has end 0 work on a new word.
func (w *world) post(op transport.Operation, completed func(word int, op *transport.Operation, err error)) (word int) {
	word = w.words
	w.words++
	s := w.ends[0]
	op.Local, op.Swap = mem.View{Block: w.views[0].Block, Data: w.word(0, word)}, uint64(word)
	op.Addr, op.Key, op.Route = mem.Addr(w.word(1, word)), w.exposed.Key(), w.exposed.Route()
	op.Local.Block.Ref(1)
	s.completed[op.Swap] = func(op *transport.Operation, err error) { completed(word, op, err) }
	s.locked(func() { s.parts.Remote.Post(op, nil) })
	return word
}

// The steps of a script.

func message(w *world) { w.send(0) }
func reply(w *world)   { w.send(1) }

// flush sends a frame whose sender waits to hear that the peer's NIC has it.
func flush(w *world) {
	w.sent[0]++
	link := w.ends[0].parts.Link
	w.ends[0].locked(func() {
		f := transport.SendControl(link, wire.KindCredit, 0, wire.Control{ID: w.sent[0]})
		f.Confirm = true
		ticket := f.Ticket
		w.atEnd = append(w.atEnd, func() { w.require(link.Reached(ticket), "a flush never ended") })
	})
}

func writeThenMessage(w *world) {
	w.set(0, w.words, payload)
	word := w.post(transport.Operation{Op: driver.OpWrite}, func(_ int, _ *transport.Operation, err error) { w.require(err == nil, "a write failed") })
	w.onMessage[w.send(0)] = func() { w.reuseWord(1, word) }
}

func bulkWrite(w *world) {
	w.set(0, w.words, payload)
	w.post(transport.Operation{Op: driver.OpWrite, Transfer: 1}, func(word int, _ *transport.Operation, err error) {
		w.require(err == nil, "a bulk write failed")
		w.reuseWord(1, word)
	})
}

func reading(transfer uint32) func(*world) {
	return func(w *world) {
		w.set(1, w.words, payload)
		w.post(transport.Operation{Op: driver.OpRead, Transfer: transfer}, func(word int, _ *transport.Operation, err error) {
			w.require(err == nil, "a read failed")
			w.reuseWord(0, word)
		})
	}
}

var read, bulkRead = reading(0), reading(1)

func fetchAdd(w *world) {
	w.post(transport.Operation{Op: driver.OpFetchAdd, Operand: 1}, func(word int, op *transport.Operation, err error) {
		seen := w.value(1, word)
		w.require(err == nil && op.Value == 0 && seen == 1 || errors.Is(err, transport.ErrOutcomeUnknown) && seen <= 1, "an atomic operation was lost or repeated")
		w.atEnd = append(w.atEnd, func() { w.require(w.value(1, word) == seen, "an atomic operation landed after its report") })
	})
}

// revoke is the last step. It sends the answer to a Revoke, on which the peer closes the memory.
func revoke(w *world) {
	w.sent[0]++
	w.ends[0].locked(func() {
		transport.SendControl(w.ends[0].parts.Link, wire.KindRevoked, 0, wire.Control{ID: w.sent[0]}).Fence = true
	})
	closed := false
	w.onMessage[w.sent[0]] = func() {
		w.ends[1].locked(func() { w.ends[1].parts.Remote.Invalidate(w.exposed, func() { closed = true }) })
	}
	w.atEnd = append(w.atEnd, func() { w.require(closed, "the memory was never closed") })
}

// An event is something that the network or a NIC does.
type event struct {
	kind      eventKind
	rail, end uint8
}

type eventKind uint8

const (
	carry    eventKind = iota // on a rail that will not fail: land and complete
	land                      // the oldest request that has left this end
	swallow                   // the same, but the peer's NIC fails with the frame inside
	complete                  // all that has landed
	fail                      // this end's queue pair
	destroy                   // that, once it has been aborted
)

func (e event) String() string {
	return fmt.Sprintf("%s(rail %d, end %d)", [...]string{"carry", "land", "swallow", "complete", "fail", "destroy"}[e.kind], e.rail, e.end)
}

// possible lists the events that could come next, if these rails are to fail. Failures are optional, and last.
func (w *world) possible(failing ...int) (events []event, optional int) {
	var failures []event
	for rail, pair := range w.links {
		fails := slices.Contains(failing, rail)
		intact := pair[0].cause == nil && pair[1].cause == nil
		for end, l := range pair {
			add := func(to *[]event, kind eventKind, possible bool) {
				if possible {
					*to = append(*to, event{kind, uint8(rail), uint8(end)})
				}
			}
			add(&events, carry, !fails && l.canLand())
			add(&events, land, fails && l.canLand())
			add(&events, complete, fails && l.canComplete())
			add(&events, destroy, l.cause != nil && !l.destroyed)
			add(&events, fail, l.cause == nil && l.peer.destroyed && l.landed < l.left) // its retries run out
			add(&failures, fail, fails && intact)
			add(&failures, swallow, fails && intact && l.canLand() && l.requests[l.landed].Kind != 0)
		}
	}
	return append(events, failures...), len(failures)
}

func (w *world) do(e event) {
	l := w.links[e.rail][e.end]
	switch e.kind {
	case carry:
		l.land(false)
		l.complete()
	case land, swallow:
		l.land(e.kind == swallow)
	case complete:
		l.complete()
	case fail:
		l.Abort(transport.Definite, errCut)
	case destroy:
		l.destroy()
	}
	if e.kind == destroy || e.kind == swallow {
		synctest.Wait()
	}
}

// checkRest is called when nothing is left to happen.
func (w *world) checkRest() {
	w.require(w.sent == w.received, "a message was lost")
	w.require(len(w.ends[0].completed) == 0, "an operation never ended")
	w.require(!w.ends[0].bond.stopping.Load() && !w.ends[1].bond.stopping.Load(), "the connection ended")
	for _, check := range w.atEnd {
		check()
	}
}

// close ends both bonds, and checks that they let go of everything.
func (w *world) close() {
	faults := len(w.faults)
	for end, s := range w.ends {
		s.parts.Link.Abort(transport.Definite, errCut)
		for _, pair := range w.links {
			if !pair[end].destroyed {
				pair[end].destroy()
			}
		}
	}
	synctest.Wait()
	w.faults = w.faults[:faults] // operations that were cut short have failed
	for end, s := range w.ends {
		w.views[end].Block.Unref()
		w.require(s.freed && s.ended != nil && len(s.completed) == 0 && w.regions[end].Close() == nil, "an ended bond holds something")
	}
}
