package rc

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// A pin holds what one use of some memory lacked.
type pin struct {
	n      int
	region *mem.Pinned // nil if the chunk's own will do
	window *window     // nil for the local side of an operation
	// bounce stands in for memory that the kernel will not pin. It starts as a copy.
	bounce *mem.Block
	closer *deferredCloser
}

func (p *pin) Len() int { return p.n }

func (p *pin) Close() {
	if p.region != nil {
		p.closer.add(p.region)
	}
	if p.window != nil {
		p.closer.add(&p.window.handle)
	}
	if p.bounce != nil {
		p.bounce.Unref()
	}
}

// Pin implements transport.Remote.
func (a *remoteAccess) Pin(view mem.View, use transport.Use) (_ transport.Pin, err error) {
	p := &pin{n: len(view.Data), closer: &a.memory.closer}
	if use.Rights != 0 {
		err = a.pinForWindow(p, view, use)
	} else {
		err = a.pinLocal(p, view, use.Partial)
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (a *remoteAccess) pinLocal(p *pin, view mem.View, partial bool) (err error) {
	if !partial {
		a.memory.Register(view.Block)
	}
	chunk := view.Block.Chunk()
	if _, usable := chunk.LKey(a.memory.domain); usable {
		return nil
	}
	err = p.register(a.memory, view.Data, chunk.Access()&driver.AccessLocalWrite, partial)
	if partial || !errors.Is(err, syscall.EFAULT) {
		return err
	}
	if p.bounce, err = a.memory.Alloc(p.n); err != nil {
		return err
	}
	if err := mem.Guard(func() { copy(p.bounce.Bytes(), view.Data) }); err != nil {
		return err
	}
	if _, usable := p.bounce.Chunk().LKey(a.memory.domain); usable {
		return nil
	}
	return p.register(a.memory, p.bounce.Bytes(), driver.AccessLocalWrite, false)
}

func (a *remoteAccess) pinForWindow(p *pin, view mem.View, use transport.Use) (err error) {
	if domain := a.windowDomain(view, use.Rights); domain != nil && !use.Partial {
		a.memory.registerIn(domain, view.Block)
	}
	usable := a.sharedRegion(view, use.Rights) != nil
	if p.window, err = a.getWindow(use, usable); err != nil || usable {
		return err
	}
	access := driver.AccessWindowBind
	if use.Rights != driver.AccessRemoteRead {
		access |= driver.AccessLocalWrite
	}
	return explainUnpinnable(p.register(a.memory, view.Data, access, use.Partial))
}

func (p *pin) register(m *memory, data []byte, access driver.Access, partial bool) (err error) {
	if p.region, err = m.registerAlone(m.domain.PD(), data, access, partial); err == nil {
		p.n = p.region.Len()
	}
	return err
}

func explainUnpinnable(err error) error {
	if errors.Is(err, syscall.EFAULT) {
		return fmt.Errorf("the kernel will not pin this memory for writing, as with a shared mapping of a file on disk: %w", err)
	}
	return err
}

// windowDomain is where view's whole chunk is registered for windows with these rights. It is nil if such a
// window needs a region of its own. A peer's writes to a region with relaxed ordering could overtake each other.
func (a *remoteAccess) windowDomain(view mem.View, rights driver.Access) *mem.Domain {
	switch {
	case !writable(view) || a.exactRegions && len(view.Data) != view.Block.Chunk().Len():
		return nil
	case rights == driver.AccessRemoteRead:
		return a.memory.domain
	}
	return a.memory.strict
}

// sharedRegion returns the region that view's chunk already has, if a window with these rights may go over it.
func (a *remoteAccess) sharedRegion(view mem.View, rights driver.Access) driver.MR {
	if domain := a.windowDomain(view, rights); domain != nil {
		if registration, ok := view.Block.Chunk().Registered(domain); ok {
			return registration.MR
		}
	}
	return nil
}

// getWindow makes a new window if the lack of one is all that called for a pin. One may have become
// spare since, but then the link would stay one short.
func (a *remoteAccess) getWindow(use transport.Use, lacked bool) (*window, error) {
	if !lacked || !use.Partial {
		a.queue.mu.Lock()
		w := a.windows.takeSpare(use)
		a.queue.mu.Unlock()
		if w != nil {
			return w, nil
		}
	}
	return newWindow(a.memory.domain.PD())
}
