package rc

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/hardware"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A window is a type 2 memory window, and the bytes that it opens to the peer while it is bound. It
// implements transport.Exposure.
type window struct {
	handle hardware.Window

	key         uint32
	use         transport.Use
	view        mem.View    // with a reference of its own
	region      driver.MR   // under the window
	own         *mem.Pinned // that region, if it was made for this bind
	invalidated func()
	place       int // in its set's bound windows
}

func newWindow(pd driver.PD) (*window, error) {
	handle, err := hardware.AllocWindow(pd)
	if err != nil {
		return nil, err
	}
	return &window{handle: handle}, nil
}

// Key is what the peer reaches the memory with.
func (w *window) Key() uint32 { return w.key }

// Route implements transport.Exposure.
func (w *window) Route() wire.Route { return wire.Route{} }

func (w *window) describeBind(wr *driver.SendWR) {
	w.handle.DescribeBind(wr, w.key, w.region, mem.Addr(w.view.Data), len(w.view.Data), w.use.Rights)
}

// close frees a bound window. If the device will not let go of it, the memory stays held.
func (w *window) close() error {
	if err := w.handle.Close(); err != nil {
		return err
	}
	defer w.view.Block.Unref()
	if w.own != nil {
		return w.own.Close()
	}
	return nil
}

// A windowSet is a link's windows. Making one is a command to the NIC's firmware, so it keeps all that
// were ever in use at once, until the link is idle.
type windowSet struct {
	closer *deferredCloser
	bound  []*window
	spare  []*window
	offers int // of the bound ones
}

// takeSpare returns nil if there is none. A message's window may go round its keys for ever, since
// only its receiver can use them. A grant never gets a key that an earlier one has had.
func (s *windowSet) takeSpare(use transport.Use) *window {
	for last := len(s.spare) - 1; last >= 0; last-- {
		w := s.spare[last]
		s.spare[last], s.spare = nil, s.spare[:last]
		if use.Partial || !w.handle.Worn() {
			return w
		}
		s.closer.add(&w.handle)
	}
	return nil
}

func (s *windowSet) bind(w *window, view mem.View, use transport.Use) {
	view.Block.Ref(1)
	w.key, w.use, w.view, w.place = w.handle.NextKey(), use, view, len(s.bound)
	s.bound = append(s.bound, w)
	if use.Partial {
		s.offers++
	}
}

// unbind is called when a window's invalidation has completed.
func (s *windowSet) unbind(w *window) {
	last := len(s.bound) - 1
	s.bound[w.place] = s.bound[last]
	s.bound[w.place].place = w.place
	s.bound[last], s.bound = nil, s.bound[:last]
	if w.use.Partial {
		s.offers--
	}
	if w.own != nil {
		s.closer.add(w.own)
	}
	w.view.Block.Unref()
	invalidated := w.invalidated
	w.view, w.region, w.own, w.invalidated = mem.View{}, nil, nil, nil
	s.spare = append(s.spare, w)
	if invalidated != nil {
		invalidated()
	}
}

func (s *windowSet) closeSpare() {
	for _, w := range s.spare {
		s.closer.add(&w.handle)
	}
	s.spare = nil
}
