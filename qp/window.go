package qp

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

// A Window is a type 2 memory window. It opens one buffer to the peer of one queue pair, for a
// time, and holds the buffer's memory until that peer can no longer reach it. Its methods are safe
// from many goroutines.
type Window struct {
	qp     *QP
	window *verbs.Window
}

// NewWindow allocates an unbound window, which is closed with the queue pair.
func (q *QP) NewWindow() (*Window, error) {
	switch {
	case q.config.Type == UD:
		return nil, fmt.Errorf("UD has no memory windows: %w", errors.ErrUnsupported)
	case !q.device.Has(device.MemoryWindows):
		return nil, fmt.Errorf("device %s has no memory windows: %w", q.device.Attr().Name, errors.ErrUnsupported)
	}
	if err := q.lock(); err != nil {
		return nil, err
	}
	defer q.control.Unlock()
	window, err := verbs.NewWindow(q.device)
	if err != nil {
		return nil, err
	}
	w := &Window{q, window}
	if q.windows == nil {
		q.windows = map[*Window]struct{}{}
	}
	q.windows[w] = struct{}{}
	return w, nil
}

// Bind opens local to the peer for a combination of buffer.RemoteRead, RemoteWrite and
// RemoteAtomic, under a new key. The descriptor works once the future has resolved, or if it
// reaches the peer in a later send on the same queue pair.
//
// The window can be bound again after an invalidation: its own, or the peer's with the option
// [Invalidate]. On a device that checks no window's bounds, as Soft-RoCE, Bind registers exactly
// those bytes.
//
// Soft-RoCE repeats a bind when it resends an earlier request, which fails the queue pair. Where it
// may lose packets, empty the send queue with [QP.WaitRoom] first.
func (w *Window) Bind(local buffer.Buffer, use buffer.Use, options ...Option) (buffer.Remote, cq.Future, error) {
	view := mem.Buffer(local).Share("Bind")
	defer view.Block.Unref()
	var remote buffer.Remote
	future, err := w.post(driver.OpBind, options, func() (wr driver.SendWR, err error) {
		switch {
		case use == buffer.Local || use&^(buffer.RemoteRead|buffer.RemoteWrite|buffer.RemoteAtomic) != 0:
			return wr, fmt.Errorf("the use is %v, and a window takes RemoteRead, RemoteWrite and RemoteAtomic", use)
		case len(view.Data) == 0:
			return wr, errors.New("the buffer is empty")
		case view.Block.Chunk().Access()&driver.AccessLocalWrite == 0:
			return wr, errors.New("the buffer is registered as read-only")
		}
		wr, err = w.window.Bind(view, verbs.Use(use).RemoteAccess())
		remote = buffer.NewRemote(wr.RemoteAddr, len(view.Data), wr.RKey, use)
		return wr, err
	})
	if err != nil {
		return buffer.Remote{}, future, err
	}
	return remote, future, nil
}

// Invalidate unbinds the window. Once the future has resolved, the key no longer works.
func (w *Window) Invalidate(options ...Option) (cq.Future, error) {
	return w.post(driver.OpLocalInvalidate, options, w.window.Invalidate)
}

func (w *Window) post(op driver.Op, options []Option, describe func() (driver.SendWR, error)) (cq.Future, error) {
	if err := w.qp.lock(); err != nil {
		return cq.Future{}, err
	}
	defer w.qp.control.Unlock()
	b := newBatch(w.qp, nil)
	defer b.end()
	d := b.begin(op, options, anyRequest)
	if b.err != nil {
		return b.postOne(d.future())
	}
	wr, err := describe()
	if d.check(err); err != nil {
		return b.postOne(d.future())
	}
	wr.Flags = d.wr.Flags
	*d.wr, d.request.Holder = wr, w.window
	future, err := b.postOne(d.future())
	if err != nil && op == driver.OpBind && !errors.Is(err, driver.ErrDoorbell) {
		w.window.Unbound() // the device never saw it
	}
	return future, err
}

// Close frees the window, after which no access through it succeeds. While a bind or an
// invalidation is in flight, it fails with an error that matches syscall.EBUSY. It is safe to call
// twice.
func (w *Window) Close() error {
	if w.qp.lock() != nil {
		return nil
	}
	defer w.qp.control.Unlock()
	w.qp.send.slots.CQ.Queue().Drain()
	err := w.window.Close(false)
	if err == nil {
		delete(w.qp.windows, w)
	}
	return err
}

func (p *pair) closeWindows() (err error) {
	for w := range p.windows {
		err = errors.Join(err, w.window.Close(true))
	}
	clear(p.windows)
	return err
}
