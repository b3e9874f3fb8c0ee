//go:build linux

package benchmarks

import (
	"errors"
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/epoll"
)

// edge is how much of each end of a piece an instant device moves, which is more than a frame's
// own fields take.
const edge = 128

// An instant device completes every send as it is posted, between queue pairs of its own that share
// one completion queue and one receive queue. It is its own driver and protection domain, and has
// only what a channel needs for messages. It checks nothing.
type instant struct {
	driver.PD
	hollow bool // whether the middle of a long piece stays behind, as if the card had moved it

	mu           sync.Mutex
	calls        uint64
	async, bell  epoll.Bell
	tag          uint32
	armed, fired bool
	regions      [][]byte
	receives     []instantReceive
	completions  []driver.WC
	taken        int // of completions
	events       []driver.Event
	lastQP       uint32
}

type instantReceive struct {
	id     uint64
	memory []byte
}

func (d *instant) List() ([]string, error) { return []string{"instant0"}, nil }

func (d *instant) Open(string) (_ driver.Device, err error) {
	d.async, err = epoll.NewBell()
	return instantContext{d}, err
}

func (d *instant) Close() error { return nil }

// enter stands for one crossing into C.
func (d *instant) enter() {
	d.mu.Lock()
	d.calls++
}

func (d *instant) complete(wc driver.WC) {
	d.completions = append(d.completions, wc)
	if d.armed {
		d.armed, d.fired = false, true
		d.bell.Ring()
	}
}

func (d *instant) resolve(sge driver.SGE) []byte {
	region := d.regions[sge.LKey]
	return region[sge.Addr-uint64(uintptr(unsafe.Pointer(&region[0]))):][:sge.Length]
}

type instantContext struct{ *instant }

func (instantContext) Attr() driver.DeviceAttr {
	return driver.DeviceAttr{
		Name: "instant0", Ports: 1, CompVectors: 1, MaxQP: 1 << 16, MaxQPDepth: 1 << 15, MaxSGE: 30, MaxCQEntries: 1 << 22,
		MaxSRQDepth: 1 << 15, MaxSRQSGE: 30, MaxMRSize: 1 << 40, MaxReadsIn: 16, MaxReadsOut: 16,
	}
}

func (instantContext) Port(uint8) (driver.PortAttr, error) {
	return driver.PortAttr{State: driver.PortActive, LinkLayer: driver.LinkInfiniBand, MTU: 4096, MaxMessage: 1 << 30, LID: 1}, nil
}

func (instantContext) GIDs(uint8) ([]driver.GIDEntry, error) {
	return []driver.GIDEntry{{GID: driver.GID{0xfe, 0x80, 15: 1}}}, nil
}

func (instantContext) PKeys(uint8) ([]uint16, error) { return []uint16{0xffff}, nil }

func (d instantContext) AllocPD() (driver.PD, error) { return d.instant, nil }
func (d instantContext) AsyncFD() int                { return int(d.async) }
func (d instantContext) Close() error                { return d.async.Close() }

func (d instantContext) Calls() uint64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.calls
}

func (d instantContext) NextEvent() (event driver.Event, ok bool, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.events) == 0 {
		d.async.Clear()
		return event, false, nil
	}
	event, d.events = d.events[0], d.events[1:]
	return event, true, nil
}

func (d instantContext) CreateCompChannel() (_ driver.CompChannel, err error) {
	d.bell, err = epoll.NewBell()
	return instantChannel(d), err
}

func (d instantContext) CreateCQ(config driver.CQConfig) (driver.CQ, error) {
	d.tag = config.Tag
	return instantCQ{d.instant, config.Entries}, nil
}

type instantChannel struct{ *instant }

func (d instantChannel) FD() int      { return int(d.bell) }
func (d instantChannel) Close() error { return d.bell.Close() }

func (d instantChannel) Events(tags []uint32) (int, error) {
	d.enter()
	defer d.mu.Unlock()
	if d.bell.Clear(); !d.fired {
		return 0, nil
	}
	d.fired, tags[0] = false, d.tag
	return 1, nil
}

type instantCQ struct {
	*instant
	entries int
}

func (d instantCQ) Entries() int { return d.entries }

func (d instantCQ) Ack(int) {
	d.enter()
	d.mu.Unlock()
}

func (d instantCQ) Arm(bool) error {
	d.enter()
	defer d.mu.Unlock()
	d.armed = true
	return nil
}

func (d instantCQ) Poll(wc []driver.WC) (n int, busy bool, err error) {
	d.enter()
	defer d.mu.Unlock()
	n = copy(wc, d.completions[d.taken:])
	if d.taken += n; d.taken == len(d.completions) {
		d.completions, d.taken = d.completions[:0], 0
	}
	return n, false, nil
}

type instantMR uint32

func (m instantMR) LKey() uint32 { return uint32(m) }
func (m instantMR) RKey() uint32 { return uint32(m) }
func (m instantMR) Close() error { return nil }

func (d *instant) Register(memory []byte, _ driver.Access) (driver.MR, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.regions = append(d.regions, memory)
	return instantMR(len(d.regions) - 1), nil
}

type instantSRQ struct {
	*instant
	depth int
}

func (d *instant) CreateSRQ(config driver.SRQConfig) (driver.SRQ, error) {
	return instantSRQ{d, config.Depth}, nil
}

func (d instantSRQ) Depth() int         { return d.depth }
func (d instantSRQ) SetLimit(int) error { return nil }

func (d instantSRQ) PostRecv(wrs []driver.RecvWR) (int, error) {
	d.enter()
	defer d.mu.Unlock()
	for _, wr := range wrs {
		d.receives = append(d.receives, instantReceive{wr.ID, d.resolve(wr.SGEs[0])})
	}
	return len(wrs), nil
}

type instantQP struct {
	driver.QP
	device    *instant
	caps      driver.QPCaps
	num, peer uint32
}

func (d *instant) CreateQP(config driver.QPConfig) (driver.QP, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lastQP++
	return &instantQP{device: d, caps: config.Caps, num: d.lastQP + 1}, nil
}

func (q *instantQP) Num() uint32         { return q.num }
func (q *instantQP) Caps() driver.QPCaps { return q.caps }
func (q *instantQP) Close() error        { return nil }

// PostRecv is refused, which also ends the trial that an endpoint makes of a new device.
func (q *instantQP) PostRecv([]driver.RecvWR) (int, error) { return 0, errors.ErrUnsupported }

func (q *instantQP) Modify(attr driver.QPAttr, mask driver.QPMask) error {
	d := q.device
	d.mu.Lock()
	defer d.mu.Unlock()
	if mask&driver.AttrDestQP != 0 {
		q.peer = attr.DestQP
	}
	if attr.State == driver.StateError {
		d.events = append(d.events, driver.Event{Type: driver.EventLastWQEReached, QP: q.num})
		d.async.Ring()
	}
	return nil
}

func (q *instantQP) PostSend(wrs []driver.SendWR) (int, error) {
	d := q.device
	d.enter()
	defer d.mu.Unlock()
	for i := range wrs {
		wr := &wrs[i]
		if wr.Op != driver.OpSend && wr.Op != driver.OpSendImm || len(d.receives) == 0 {
			return i, errors.New("an instant device takes only sends for which a receive is posted")
		}
		into := d.receives[len(d.receives)-1]
		d.receives = d.receives[:len(d.receives)-1]
		length := copy(into.memory, wr.Data)
		for _, sge := range wr.SGEs {
			from, to := d.resolve(sge), into.memory[length:][:sge.Length]
			if length += len(from); d.hollow && len(from) > 2*edge {
				copy(to, from[:edge])
				from, to = from[len(from)-edge:], to[len(to)-edge:]
			}
			copy(to, from)
		}
		arrival := driver.WC{ID: into.id, Op: driver.WCRecv, Length: uint32(length), QP: q.peer}
		if wr.Op == driver.OpSendImm {
			arrival.Flags, arrival.Imm = driver.WCHasImm, wr.Imm
		}
		d.complete(arrival)
		if wr.Flags&driver.Signaled != 0 {
			d.complete(driver.WC{ID: wr.ID, Op: driver.WCSend, QP: q.num})
		}
	}
	return len(wrs), nil
}
