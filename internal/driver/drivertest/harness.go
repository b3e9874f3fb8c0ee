package drivertest

import (
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/epoll"
)

const (
	patience   = 30 * time.Second // only a hang takes this long
	memorySize = 256 << 10
	pathMTU    = 1024
	qKey       = 0x11111111

	remoteRights = driver.AccessRemoteRead | driver.AccessRemoteWrite | driver.AccessRemoteAtomic
)

// A pair is two contexts that can reach each other. Whatever a case makes is closed when it ends.
type pair struct {
	*require.Assertions
	t        *testing.T
	target   Target
	extended bool
	a, b     *side
}

// A side is one context, with a CQ that is polled whenever the case waits.
type side struct {
	*pair
	*region
	dev    driver.Device
	pd     driver.PD
	cq     driver.CQ
	toPeer driver.Address
	polled []driver.WC // not yet claimed by the case
	open   []io.Closer
}

func newPair(t *testing.T, target Target, extended bool) *pair {
	p := &pair{Assertions: require.New(t), t: t, target: target, extended: extended}
	p.a, p.b = p.newSide(), p.newSide()
	if target.Link != nil {
		p.a.toPeer, p.b.toPeer = target.Link(t, p.a.dev, p.b.dev)
	} else {
		p.a.toPeer, p.b.toPeer = p.a.addressOf(p.b), p.b.addressOf(p.a)
	}
	return p
}

func (p *pair) newSide() *side {
	s := &side{pair: p, dev: p.target.Open(p.t)}
	s.open = []io.Closer{s.dev}
	p.t.Cleanup(func() {
		for _, object := range slices.Backward(s.open) {
			if err := object.Close(); err != nil {
				p.t.Errorf("close %T: %v", object, err)
			}
		}
	})
	s.pd = s.newPD()
	s.cq = s.newCQ(driver.CQConfig{Entries: 512})
	s.region = s.register(s.pd, memorySize, driver.AccessLocalWrite|s.remoteRights())
	return s
}

func (p *pair) has(c driver.Capability) bool { return p.a.dev.Attr().Capabilities.Has(c) }

func (p *pair) is(trait Trait) bool { return p.target.Traits&trait != 0 }

// either picks the expectation that goes with a trait or capability.
func either[T any](condition bool, with, without T) T {
	if condition {
		return with
	}
	return without
}

func (s *side) remoteRights() driver.Access {
	if s.dev.Attr().Capabilities.Has(driver.CapAtomics) {
		return remoteRights
	}
	return remoteRights &^ driver.AccessRemoteAtomic
}

func (s *side) gid() driver.GIDEntry {
	gids, err := s.dev.GIDs(1)
	s.NoError(err)
	s.NotEmpty(gids)
	routable := slices.IndexFunc(gids, func(e driver.GIDEntry) bool { return !e.GID.Addr().IsLinkLocalUnicast() })
	return gids[max(routable, 0)]
}

func (s *side) port() driver.PortAttr {
	port, err := s.dev.Port(1)
	s.NoError(err)
	return port
}

func (s *side) addressOf(peer *side) driver.Address {
	return driver.Address{
		Port: 1, LID: peer.port().LID, Global: true, GID: peer.gid().GID, SourceIndex: s.gid().Index, HopLimit: 64,
	}
}

// own checks that an object was made, and closes it at the end unless the case does so first.
func (s *side) own(object io.Closer, err error) {
	s.t.Helper()
	s.NoError(err)
	s.open = append(s.open, object)
}

func (s *side) close(object io.Closer) {
	s.t.Helper()
	s.NoError(object.Close())
	s.open = slices.DeleteFunc(s.open, func(o io.Closer) bool { return o == object })
}

func (s *side) newPD() driver.PD {
	pd, err := s.dev.AllocPD()
	s.own(pd, err)
	return pd
}

func (s *side) newCQ(config driver.CQConfig) driver.CQ {
	cq, err := s.dev.CreateCQ(config)
	s.own(cq, err)
	return cq
}

func (s *side) newChannel() driver.CompChannel {
	channel, err := s.dev.CreateCompChannel()
	s.own(channel, err)
	return channel
}

func (s *side) newSRQ(depth int, tag uint32) driver.SRQ {
	srq, err := s.pd.CreateSRQ(driver.SRQConfig{Depth: depth, MaxSGE: 2, Tag: tag})
	s.own(srq, err)
	return srq
}

// A region is registered memory, which starts out random.
type region struct {
	mr  driver.MR
	mem []byte
}

func (s *side) register(pd driver.PD, size int, access driver.Access) *region {
	words := make([]uint64, size/8)
	for i := range words {
		words[i] = rand.Uint64()
	}
	r := &region{mem: unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), size)}
	var err error
	r.mr, err = pd.Register(r.mem, access)
	s.own(r.mr, err)
	return r
}

func (r *region) addr(offset int) uint64 {
	return uint64(uintptr(unsafe.Pointer(&r.mem[0]))) + uint64(offset)
}

// at lists ranges, given as pairs of offset and length.
func (r *region) at(ranges ...int) []driver.SGE {
	var sges []driver.SGE
	for span := range slices.Chunk(ranges, 2) {
		sges = append(sges, driver.SGE{Addr: r.addr(span[0]), Length: uint32(span[1]), LKey: r.mr.LKey()})
	}
	return sges
}

// remote is a signalled one-sided request on the region.
func (r *region) remote(op driver.Op, offset int, local []driver.SGE) driver.SendWR {
	return driver.SendWR{Op: op, Flags: driver.Signaled, SGEs: local, RemoteAddr: r.addr(offset), RKey: r.mr.RKey()}
}

// until polls both sides, which is what moves a device that runs on its callers' time.
func (p *pair) until(what string, done func() bool) {
	p.t.Helper()
	deadline := time.Now().Add(patience)
	for idle := 0; !done(); idle++ {
		if time.Now().After(deadline) {
			p.t.Fatalf("still waiting for %s; unclaimed completions: %+v and %+v", what, p.a.polled, p.b.polled)
		}
		if movedA, movedB := p.a.poll(), p.b.poll(); movedA || movedB {
			idle = 0
		} else if idle > 20 {
			time.Sleep(100 * time.Microsecond) // leave the processor to the kernel's device
		}
	}
}

func (s *side) poll() bool {
	var wc [16]driver.WC
	n, busy, err := s.cq.Poll(wc[:])
	s.NoError(err)
	s.polled = append(s.polled, wc[:n]...)
	return n > 0 || busy
}

// take waits for n completions on a CQ other than the side's own.
func (p *pair) take(cq driver.CQ, n int) []driver.WC {
	p.t.Helper()
	wc, got := make([]driver.WC, n), 0
	p.until("completions", func() bool {
		more, _, err := cq.Poll(wc[got:])
		p.NoError(err)
		got += more
		return got == n
	})
	return wc
}

// spin uses the CQ's own Spin or, if it has none, does what that stands for.
func (p *pair) spin(cq driver.CQ, wc []driver.WC, tries int) (n int) {
	p.t.Helper()
	var err error
	if spinner, ok := cq.(driver.Spinner); ok {
		n, err = spinner.Spin(wc, tries)
	} else {
		for left := max(tries, 1); left > 0 && n == 0 && err == nil; left-- {
			n, _, err = cq.Poll(wc)
		}
	}
	p.NoError(err)
	return n
}

func (p *pair) empty(cq driver.CQ) {
	p.t.Helper()
	wc := make([]driver.WC, 4)
	n, _, err := cq.Poll(wc)
	p.NoError(err)
	p.Empty(wc[:n])
}

// quiet checks that the side has no completion that the case has not claimed.
func (s *side) quiet() {
	s.t.Helper()
	s.poll()
	s.Empty(s.polled)
}

func (p *pair) readable(fd int) bool {
	set, err := epoll.New()
	p.NoError(err)
	defer set.Close()
	p.NoError(set.Add(fd, epoll.Readable, 0))
	n, err := set.Poll(make([]epoll.Ready, 1))
	p.NoError(err)
	return n > 0
}

// asyncEvents takes the async events that are waiting.
func (s *side) asyncEvents() (events []driver.Event) {
	for {
		event, ok, err := s.dev.NextEvent()
		s.NoError(err)
		if !ok {
			return events
		}
		events = append(events, event)
	}
}

// awaitEvent waits on the descriptor for an async event, and discards others.
func (s *side) awaitEvent(want driver.Event) {
	s.t.Helper()
	s.until(want.Type.String(), func() bool {
		return s.readable(s.dev.AsyncFD()) && slices.Contains(s.asyncEvents(), want)
	})
}
