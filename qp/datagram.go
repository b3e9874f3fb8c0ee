package qp

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

const (
	// GRHSize is the room that a datagram's routing header takes before its payload, whether or
	// not it came with one.
	GRHSize = driver.GRHSize
	// MulticastQP is the QP in the [Address] of a multicast group.
	MulticastQP = maxNumber
)

// An AddressHandle is a destination for datagrams, which the option [To] names. Any UD queue pair
// of its device can use it, from many goroutines.
type AddressHandle struct {
	device   *verbs.Device
	raw      driver.AH
	qp, qkey uint32
	child    *verbs.Child

	mu       sync.Mutex
	requests int
	closed   bool
}

// NewAddressHandle resolves the way from a UD queue pair's port to peer, which may block.
func (q *QP) NewAddressHandle(peer Address) (*AddressHandle, error) {
	return q.newHandle(peer.QP, peer.QKey, func() (Path, error) { return q.pathTo(peer) })
}

// ReplyHandle is NewAddressHandle for the sender of a datagram, from the completion and the buffer
// of its receive. Replies carry this queue pair's own QKey.
func (q *QP) ReplyHandle(c cq.Completion, received buffer.Buffer) (*AddressHandle, error) {
	header := received.Bytes()
	if len(header) < GRHSize {
		return nil, fmt.Errorf("a buffer of %d bytes cannot hold a datagram's header of %d", len(header), GRHSize)
	}
	wc := driver.WC{
		Op: driver.WCRecv, Length: uint32(c.Length), QP: c.QP,
		SourceQP: c.From.QP, SourceLID: c.From.LID, ServiceLevel: c.From.ServiceLevel, PathBits: c.From.PathBits,
	}
	if c.From.Global {
		wc.Flags = driver.WCHasGRH
	}
	return q.newHandle(c.From.QP, 0, func() (Path, error) {
		return q.device.Domain().PD().ReplyAddress(wc, header[:GRHSize], q.local.Port)
	})
}

func (q *QP) newHandle(number, qkey uint32, find func() (Path, error)) (*AddressHandle, error) {
	if q.config.Type != UD {
		return nil, fmt.Errorf("%v has no address handles: %w", q.config.Type, errors.ErrUnsupported)
	}
	if _, err := q.currentMonitor(); err != nil {
		return nil, err
	}
	if err := q.device.Enter(); err != nil {
		return nil, err
	}
	defer q.device.Leave()
	h := &AddressHandle{device: q.device, qp: number, qkey: cmp.Or(qkey, q.config.QKey, defaultQKey)}
	path, err := find()
	if err == nil {
		h.raw, err = q.device.Domain().PD().CreateAH(path)
	}
	if err != nil {
		return nil, fmt.Errorf("create address handle: %w", explainPath(err, path))
	}
	h.child = q.device.Adopt(verbs.StageAddress, "address handle", h.Close)
	return h, nil
}

// address aims a request at h, which it then holds.
func (h *AddressHandle) address(d *draft) error {
	switch {
	case h == nil:
		return errors.New("the address handle is nil")
	case h.device != d.qp.device:
		return errors.New("the address handle belongs to another device")
	case d.request.Holder != nil:
		return errors.New("a datagram has one destination")
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return fmt.Errorf("address handle: %w", net.ErrClosed)
	}
	h.requests++
	d.request.Holder = (*heldHandle)(h)
	d.wr.AH, d.wr.DestQP, d.wr.QKey = h.raw, h.qp, h.qkey
	return nil
}

type heldHandle AddressHandle

func (h *heldHandle) RequestEnded(driver.Op, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.requests--; h.closed {
		_ = (*AddressHandle)(h).destroy() // the device tries again, and reports it, when it closes
	}
}

// Close refuses new sends, and destroys the handle once those in flight are done. It is safe to
// call twice.
func (h *AddressHandle) Close() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closed = true
	return h.destroy()
}

func (h *AddressHandle) destroy() error {
	if h.requests > 0 || h.raw == nil {
		return nil
	}
	if err := h.raw.Close(); err != nil {
		return fmt.Errorf("destroy address handle: %w", err)
	}
	h.raw = nil
	h.child.Forget()
	return nil
}

type group struct {
	gid device.GID
	lid uint16
}

// Attach has a UD queue pair receive the datagrams for a multicast group, until Detach or Close.
// To send to it, use an Address with its GID, its LID and [MulticastQP].
//
// As with ibv_attach_mcast, the port must have joined the group. On RoCE, net.ListenMulticastUDP
// on its interface does that.
func (q *QP) Attach(gid device.GID, lid uint16) error {
	switch {
	case q.config.Type != UD:
		return fmt.Errorf("%v has no multicast: %w", q.config.Type, errors.ErrUnsupported)
	case !q.device.Has(device.Multicast):
		return fmt.Errorf("device %s has no multicast: %w", q.device.Attr().Name, errors.ErrUnsupported)
	case !gid.Addr().IsMulticast():
		return fmt.Errorf("the GID %v is not that of a multicast group", gid)
	}
	if err := q.lock(); err != nil {
		return err
	}
	defer q.control.Unlock()
	if _, attached := q.groups[group{gid, lid}]; attached {
		return nil
	}
	if err := q.raw.AttachMulticast(gid, lid); err != nil {
		return fmt.Errorf("attach to multicast group %v: %w", gid, err)
	}
	if q.groups == nil {
		q.groups = map[group]struct{}{}
	}
	q.groups[group{gid, lid}] = struct{}{}
	return nil
}

// Detach undoes Attach.
func (q *QP) Detach(gid device.GID, lid uint16) error {
	if err := q.lock(); err != nil {
		return err
	}
	defer q.control.Unlock()
	if _, attached := q.groups[group{gid, lid}]; !attached {
		return fmt.Errorf("the queue pair is not attached to multicast group %v", gid)
	}
	return q.leave(group{gid, lid})
}

func (p *pair) leave(g group) error {
	if err := p.raw.DetachMulticast(g.gid, g.lid); err != nil {
		return fmt.Errorf("detach from multicast group %v: %w", g.gid, err)
	}
	delete(p.groups, g)
	return nil
}

func (p *pair) leaveGroups() (err error) {
	for g := range p.groups {
		err = errors.Join(err, p.leave(g))
	}
	return err
}
