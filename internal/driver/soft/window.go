//go:build linux

package soft

import (
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/track"
)

// A window is bound while it has a region, and then serves only the queue pair that bound it.
type window struct {
	grant
	posted atomic.Uint32 // the key of the latest bind posted
	region *region
	qp     *qp
	item   *track.Item
	closed bool
}

func (p *pd) AllocWindow() (driver.Window, error) {
	d := p.dev
	if err := p.begin(CallAllocWindow); err != nil {
		return nil, err
	}
	defer d.finish(CallAllocWindow)
	if !d.model.has(driver.CapWindows) {
		return nil, unsupported(driver.CapWindows)
	}
	w := &window{grant: grant{pd: p}}
	w.window = w
	if err := d.keys.add(&w.grant); err != nil {
		return nil, err
	}
	w.posted.Store(w.key)
	p.users++
	w.item = track.Begin("memory window")
	return w, nil
}

func (w *window) RKey() uint32 { return w.posted.Load() }

func (w *window) Close() error {
	d := w.pd.dev
	d.mu.Lock()
	defer d.unlock()
	if w.closed {
		return errClosed
	}
	w.closed = true
	w.unbind()
	d.keys.remove(&w.grant)
	w.pd.users--
	w.item.End()
	return nil
}

func (w *window) unbind() {
	if w.region != nil {
		w.region.windows--
		w.qp.windows--
		w.region, w.qp, w.memory, w.access = nil, nil, nil, 0
	}
}

// bind carries out an OpBind.
func (q *qp) bind(r *request) bool {
	w, under := r.window, r.region
	memory, inside := under.slice(r.addr, r.operand)
	switch {
	case q.dev.model.FailsBinds, w.closed, under.closed, w.region != nil, w.pd != q.pd, under.pd != q.pd,
		!inside, len(memory) == 0, r.key>>8 != w.key>>8, r.access&^remoteRights != 0,
		under.access&driver.AccessWindowBind == 0,
		r.access&changingRights != 0 && under.access&driver.AccessLocalWrite == 0:
		return false
	}
	w.key, w.access, w.base, w.memory = r.key, r.access, r.addr, memory
	w.region, w.qp = under, q
	under.windows++
	q.windows++
	return true
}

// invalidate unbinds the window that has this key, unless another queue pair bound it.
func (q *qp) invalidate(key uint32) bool {
	g := q.dev.keys.find(key, q.pd)
	if g == nil || g.window == nil || g.window.qp != nil && g.window.qp != q {
		return false
	}
	g.window.unbind()
	return true
}
