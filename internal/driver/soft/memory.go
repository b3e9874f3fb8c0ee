//go:build linux

package soft

import (
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/page"
	"github.com/verbena-rdma/verbena/internal/track"
)

const (
	remoteRights = driver.AccessRemoteRead | driver.AccessRemoteWrite | driver.AccessRemoteAtomic | flushRights
	flushRights  = driver.AccessFlushVisibility | driver.AccessFlushPersistence
	knownRights  = remoteRights | driver.AccessLocalWrite | driver.AccessWindowBind |
		driver.AccessOnDemand | driver.AccessRelaxedOrdering
	// changingRights need local write on the region.
	changingRights = driver.AccessRemoteWrite | driver.AccessRemoteAtomic
)

type pd struct {
	dev    *Device
	users  int
	item   *track.Item
	closed bool
}

// AllocPD allocates a protection domain.
func (d *Device) AllocPD() (driver.PD, error) {
	if err := d.begin(CallAllocPD); err != nil {
		return nil, err
	}
	defer d.finish(CallAllocPD)
	d.pds++
	return &pd{dev: d, item: track.Begin("protection domain")}, nil
}

// begin is the device's, for a call that makes something in the domain.
func (p *pd) begin(call Call) error {
	err := p.dev.begin(call)
	if err == nil && p.closed {
		p.dev.finish(call)
		return errClosed
	}
	return err
}

func (p *pd) Close() error {
	p.dev.mu.Lock()
	defer p.dev.unlock()
	if p.closed {
		return errClosed
	}
	if p.users > 0 {
		return inUse("protection domain still has %d objects", p.users)
	}
	p.closed = true
	p.dev.pds--
	p.item.End()
	return nil
}

// A grant is the memory that a key opens.
type grant struct {
	key    uint32 // an index into the key table, then 8 bits that vary
	access driver.Access
	pd     *pd
	base   uint64
	memory []byte
	window *window // nil for a region
}

func (g *grant) slice(addr, length uint64) (memory []byte, ok bool) {
	offset, size := addr-g.base, uint64(len(g.memory))
	if offset > size || length > size-offset {
		return nil, false
	}
	return g.memory[offset : offset+length], true
}

type keyTable struct {
	grants []*grant
	free   []uint32 // the last key of each vacant index, oldest first
}

const (
	maxKeys = 1 << 24
	// An index is reused only when so many are vacant, so that a stale key stays invalid for long.
	vacantKeys = 1024
)

func (t *keyTable) add(g *grant) error {
	if len(t.grants) == 0 {
		t.grants = append(t.grants, nil) // key 0 is never valid
	}
	switch {
	case len(t.free) > vacantKeys:
		g.key, t.free = driver.NextKey(t.free[0]), t.free[1:]
		t.grants[g.key>>8] = g
	case len(t.grants) < maxKeys:
		g.key = uint32(len(t.grants)) << 8
		t.grants = append(t.grants, g)
	default:
		return fmt.Errorf("all %d memory keys are in use: %w", maxKeys, syscall.ENOMEM)
	}
	return nil
}

func (t *keyTable) remove(g *grant) {
	t.grants[g.key>>8] = nil
	t.free = append(t.free, g.key)
}

func (t *keyTable) find(key uint32, p *pd) *grant {
	if index := int(key >> 8); index < len(t.grants) {
		if g := t.grants[index]; g != nil && g.key == key && g.pd == p {
			return g
		}
	}
	return nil
}

func (p *pd) local(sge *driver.SGE, need driver.Access) (memory []byte, ok bool) {
	g := p.dev.keys.find(sge.LKey, p)
	if g == nil || g.window != nil || g.access&need != need {
		return nil, false
	}
	return g.slice(sge.Addr, uint64(sge.Length))
}

// gather sets the device's spans to n bytes of a scatter list, from offset on. It is called for each
// packet, so that no memory is touched after its region has closed.
func (p *pd) gather(sges []driver.SGE, offset, n uint32, need driver.Access) bool {
	d := p.dev
	d.spans = d.spans[:0]
	for i := 0; n > 0 && i < len(sges); i++ {
		sge := &sges[i]
		if offset >= sge.Length {
			offset -= sge.Length
			continue
		}
		memory, ok := p.local(sge, need)
		if !ok {
			return false
		}
		take := min(n, sge.Length-offset)
		d.spans = append(d.spans, memory[offset:offset+take])
		offset, n = 0, n-take
	}
	return n == 0
}

// remote returns the memory that q's peer names, if it may have it. An empty range needs no key.
func (q *qp) remote(key uint32, addr, length uint64, need driver.Access) (memory []byte, ok bool) {
	if length == 0 {
		return nil, true
	}
	g := q.dev.keys.find(key, q.pd)
	if g == nil || g.access&need != need {
		return nil, false
	}
	if w := g.window; w != nil {
		if w.qp != q {
			return nil, false
		}
		if !q.dev.model.has(driver.CapWindowBounds) {
			g = &w.region.grant
		}
	}
	return g.slice(addr, length)
}

func scatter(spans [][]byte, payload []byte) {
	for _, span := range spans {
		payload = payload[copy(span, payload):]
	}
}

type region struct {
	grant
	windows int
	locked  uint64
	item    *track.Item
	closed  bool
}

func (p *pd) Register(memory []byte, access driver.Access) (driver.MR, error) {
	d := p.dev
	if err := p.begin(CallRegister); err != nil {
		return nil, err
	}
	defer d.finish(CallRegister)
	if err := d.checkRegion(memory, access); err != nil {
		return nil, err
	}
	r := &region{grant: grant{access: access, pd: p, base: uint64(address(memory)), memory: memory}}
	r.locked = wholePages(int(address(memory))%page.Size + len(memory))
	if err := d.faults.lock(r.locked); err != nil {
		return nil, err
	}
	if err := d.keys.add(&r.grant); err != nil {
		d.faults.unlock(r.locked)
		return nil, err
	}
	p.users++
	r.item = track.Begin("memory region")
	return r, nil
}

func (d *Device) checkRegion(memory []byte, access driver.Access) error {
	writable := access&driver.AccessLocalWrite != 0
	switch {
	case len(memory) == 0 || uint64(len(memory)) > d.model.Attr.MaxMRSize:
		return invalid("a region of %d bytes, and the device takes 1 to %d", len(memory), d.model.Attr.MaxMRSize)
	case access&^knownRights != 0:
		return invalid("unknown rights %v", access&^knownRights)
	case access&changingRights != 0 && !writable:
		return invalid("%v needs local write", access&changingRights)
	case access&driver.AccessFlushVisibility != 0 && !d.model.has(driver.CapFlushVisibility),
		access&driver.AccessFlushPersistence != 0 && !d.model.has(driver.CapFlushPersistence):
		return unsupported(access & flushRights)
	}
	// Pinning would refuse memory that is read-only or beyond the end of its file. Faulting in both
	// ends catches that without making the whole region resident.
	advice := unix.MADV_POPULATE_READ
	if writable {
		advice = unix.MADV_POPULATE_WRITE
	}
	if !canPopulate() {
		return nil
	}
	for _, end := range [][]byte{memory[:1], memory[len(memory)-1:]} {
		if errno := onPages(unix.SYS_MADVISE, end, advice); errno != 0 {
			return fmt.Errorf("memory is not mapped for the rights %q (%s): %w", access, errno.Error(), syscall.EFAULT)
		}
	}
	return nil
}

// canPopulate is false before Linux 5.14.
func canPopulate() bool { return onPages(unix.SYS_MADVISE, nil, unix.MADV_POPULATE_READ) == 0 }

func address(memory []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(memory))) }

// onPages calls madvise or msync on the pages that hold memory.
func onPages(trap uintptr, memory []byte, argument int) syscall.Errno {
	lead := address(memory) % uintptr(os.Getpagesize())
	_, _, errno := unix.Syscall(trap, address(memory)-lead, lead+uintptr(len(memory)), uintptr(argument))
	return errno
}

// word views 8 aligned bytes.
func word(memory []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&memory[:8][0])) }

func wholePages(bytes int) uint64 { return uint64(page.RoundUp(bytes)) }

func (r *region) LKey() uint32 { return r.key }
func (r *region) RKey() uint32 { return r.key }

func (r *region) Close() error {
	d := r.pd.dev
	d.mu.Lock()
	defer d.unlock()
	if r.closed {
		return errClosed
	}
	if r.windows > 0 {
		return inUse("memory region still has %d windows bound", r.windows)
	}
	r.closed = true
	d.keys.remove(&r.grant)
	d.faults.unlock(r.locked)
	r.pd.users--
	r.item.End()
	return nil
}
