package verbs

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/hardware"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// A Window is a type 2 memory window. It holds the memory that it is bound to until the device
// has said that no peer can reach it. Its owner serialises Bind, Invalidate and Close.
type Window struct {
	device *Device
	window hardware.Window
	exact  driver.MR // registered for the latest bind alone, or nil

	mu      sync.Mutex
	block   *mem.Block // nil while unbound
	key     uint32
	pending int // requests in flight
	closed  bool
}

// NewWindow allocates an unbound window.
func NewWindow(d *Device) (*Window, error) {
	window, err := hardware.AllocWindow(d.pd)
	if err != nil {
		return nil, err
	}
	return &Window{device: d, window: window}, nil
}

var errWindowClosed = fmt.Errorf("memory window: %w", net.ErrClosed)

// Bind describes a request that binds the window to view, and takes a reference of its own. The
// window must become the request's Holder.
func (w *Window) Bind(view mem.View, access driver.Access) (driver.SendWR, error) {
	w.mu.Lock()
	closed, busy := w.closed, w.block != nil || w.pending > 0
	w.mu.Unlock()
	switch {
	case closed:
		return driver.SendWR{}, errWindowClosed
	case uint64(len(view.Data)) > driver.MaxWindowSize:
		return driver.SendWR{}, fmt.Errorf("%d bytes is over a window's limit of %d", len(view.Data), driver.MaxWindowSize)
	case busy:
		return driver.SendWR{}, fmt.Errorf("the window is still bound; wait for its invalidation: %w", syscall.EBUSY)
	}
	if err := w.refresh(); err != nil {
		return driver.SendWR{}, err
	}
	region, err := w.regionFor(view)
	if err != nil {
		return driver.SendWR{}, err
	}
	view.Block.Ref(1)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.block, w.key, w.pending = view.Block, w.window.NextKey(), 1
	w.device.mu.Lock()
	defer w.device.mu.Unlock()
	w.device.windows[w.key] = w
	var wr driver.SendWR
	w.window.DescribeBind(&wr, w.key, region, mem.Addr(view.Data), len(view.Data), access)
	return wr, nil
}

// refresh drops what the last bind left, and a window whose next key has been seen before.
func (w *Window) refresh() error {
	if w.window.Worn() {
		window, err := hardware.AllocWindow(w.device.pd)
		if err != nil {
			return err
		}
		if err := w.window.Close(); err != nil {
			return errors.Join(err, window.Close())
		}
		w.window = window
	}
	return w.closeExact()
}

func (w *Window) closeExact() error {
	if w.exact != nil {
		if err := w.exact.Close(); err != nil {
			return fmt.Errorf("deregister a window's memory: %w", err)
		}
		w.exact = nil
	}
	return nil
}

// regionFor gives a device that checks only a region's bounds a region of exactly the view.
func (w *Window) regionFor(view mem.View) (driver.MR, error) {
	chunk := view.Block.Chunk()
	if !hardware.NeedsExactRegion(w.device.attr.Capabilities) && chunk.Access()&driver.AccessWindowBind != 0 {
		registration, err := chunk.Register(w.device.domain)
		return registration.MR, err
	}
	exact, err := w.device.pd.Register(view.Data, driver.AccessLocalWrite|driver.AccessWindowBind)
	if err != nil {
		return nil, fmt.Errorf("register %d bytes for a window: %w", len(view.Data), err)
	}
	w.exact = exact
	return exact, nil
}

// Invalidate describes a request that unbinds the window, which must become its Holder.
func (w *Window) Invalidate() (driver.SendWR, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.closed:
		return driver.SendWR{}, errWindowClosed
	case w.block == nil:
		return driver.SendWR{}, errors.New("the window is not bound")
	}
	w.pending++
	return driver.SendWR{Op: driver.OpLocalInvalidate, RKey: w.key}, nil
}

// RequestEnded implements Holder. A flushed bind may have taken effect, so it unbinds nothing.
func (w *Window) RequestEnded(op driver.Op, succeeded bool) {
	w.mu.Lock()
	w.pending--
	w.mu.Unlock()
	if op == driver.OpLocalInvalidate && succeeded {
		w.Unbound()
	}
}

// Unbound releases the memory of a window that no peer can reach.
func (w *Window) Unbound() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.block == nil {
		return
	}
	w.block.Unref()
	w.block = nil
	w.device.mu.Lock()
	defer w.device.mu.Unlock()
	delete(w.device.windows, w.key)
}

// invalidated handles a peer's invalidation of key.
func (d *Device) invalidated(key uint32) {
	d.mu.Lock()
	w := d.windows[key]
	d.mu.Unlock()
	if w != nil {
		w.Unbound()
	}
}

// Close frees the window. Unless its queue pair has stopped, it fails with EBUSY while a request
// names it.
func (w *Window) Close(stopped bool) error {
	w.mu.Lock()
	closed, busy := w.closed, w.pending > 0 && !stopped
	w.mu.Unlock()
	switch {
	case closed:
		return nil
	case busy:
		return fmt.Errorf("close memory window: a bind or an invalidation is in flight: %w", syscall.EBUSY)
	}
	if err := w.window.Close(); err != nil {
		return err
	}
	w.mu.Lock()
	w.closed = true
	w.mu.Unlock()
	defer w.Unbound()
	return w.closeExact()
}
