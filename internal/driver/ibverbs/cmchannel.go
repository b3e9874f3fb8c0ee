//go:build linux

package ibverbs

/*
#include "call.h"
#include "cmabi.h"

static struct vb_event_channel *vb_create_event_channel(uintptr_t function) {
	return ((struct vb_event_channel *(*)(void))function)();
}

VB_CALLER(int, create_id, (void *channel, void *id, void *context, int space), channel, id, context, space)

static struct vb_cm_id *vb_event_id(struct vb_cm_event *event) { return (void *)event->id; }

static const void *vb_event_data(struct vb_cm_event *event) { return (void *)event->param.conn.private_data; }
*/
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/track"
)

// A cmLibrary is a loaded librdmacm.
type cmLibrary struct {
	createChannel, destroyChannel, getEvent, ackEvent function
	createID, destroyID, setOption, initQPAttr        function
	bindAddr, listen, resolveAddr, resolveRoute       function
	connect, establish, accept, reject, disconnect    function
}

func (l *cmLibrary) symbols() []symbol {
	const first, ownQP = "RDMACM_1.0", "RDMACM_1.2"
	return []symbol{
		{&l.createChannel, "rdma_create_event_channel", first},
		{&l.destroyChannel, "rdma_destroy_event_channel", first},
		{&l.getEvent, "rdma_get_cm_event", first},
		{&l.ackEvent, "rdma_ack_cm_event", first},
		{&l.createID, "rdma_create_id", first},
		{&l.destroyID, "rdma_destroy_id", first},
		{&l.setOption, "rdma_set_option", first},
		{&l.initQPAttr, "rdma_init_qp_attr", ownQP},
		{&l.bindAddr, "rdma_bind_addr", first},
		{&l.listen, "rdma_listen", first},
		{&l.resolveAddr, "rdma_resolve_addr", first},
		{&l.resolveRoute, "rdma_resolve_route", first},
		{&l.connect, "rdma_connect", first},
		{&l.establish, "rdma_establish", ownQP},
		{&l.accept, "rdma_accept", first},
		{&l.reject, "rdma_reject", first},
		{&l.disconnect, "rdma_disconnect", first},
	}
}

type cmChannel struct {
	lib  cmLibrary
	raw  *C.struct_vb_event_channel
	item *track.Item

	// mu is held from taking an event until its identifier is found. An identifier leaves ids
	// before it is destroyed, and that waits for the ack, so an address is never found stale.
	mu  sync.Mutex
	ids map[C.uintptr_t]*cmID
}

// OpenCM opens an event channel. The error matches driver.ErrNoLibrary if librdmacm is missing,
// and driver.ErrNoDevice if the host has no device or no connection manager.
func OpenCM() (CMChannel, error) {
	c := &cmChannel{ids: map[C.uintptr_t]*cmID{}}
	if err := link("librdmacm.so.1", "librdmacm1", c.lib.symbols()); err != nil {
		return nil, err
	}
	var errno error
	if c.raw, errno = C.vb_create_event_channel(c.lib.createChannel); c.raw == nil {
		if errors.Is(errno, syscall.ENODEV) || errors.Is(errno, syscall.ENOENT) || errors.Is(errno, syscall.ENOSYS) {
			return nil, fmt.Errorf("%w: rdma_cm needs a device and the kernel module rdma_ucm: %w",
				driver.ErrNoDevice, errno)
		}
		return nil, failed("open rdma_cm", cause(errno))
	}
	c.item = track.Begin("rdma_cm event channel")
	if err := syscall.SetNonblock(c.FD(), true); err != nil {
		return nil, errors.Join(failed("open rdma_cm", err), c.Close())
	}
	return c, nil
}

func (c *cmChannel) FD() int { return int(c.raw.fd) }

func (c *cmChannel) NewID() (CMID, error) {
	var raw *C.struct_vb_cm_id
	result, errno := C.vb_create_id(c.lib.createID, unsafe.Pointer(c.raw), unsafe.Pointer(&raw), nil, C.VB_RDMA_PS_TCP)
	if result != 0 {
		return nil, failed("create rdma_cm identifier", cause(errno))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.adoptLocked(raw), nil
}

func (c *cmChannel) adoptLocked(raw *C.struct_vb_cm_id) *cmID {
	id := &cmID{newObject("rdma_cm identifier", unsafe.Pointer(raw), c.lib.destroyID), c}
	c.ids[id.address()] = id
	return id
}

func (c *cmChannel) Next() (CMEvent, bool, error) {
	for {
		event, err := c.take()
		switch {
		case errors.Is(err, syscall.EAGAIN):
			return CMEvent{}, false, nil
		case err != nil:
			return CMEvent{}, false, failed("read rdma_cm event", err)
		case event.ID != nil:
			return event, true, nil
		case event.Request != nil: // its listener is closing
			_ = event.Request.Close() // nobody is left to tell
		}
	}
}

// take copies one event. Its ID is nil if that identifier is closing.
func (c *cmChannel) take() (CMEvent, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var raw *C.struct_vb_cm_event
	if result, errno := C.vb_act_with(c.lib.getEvent, unsafe.Pointer(c.raw), unsafe.Pointer(&raw)); result != 0 {
		return CMEvent{}, cause(errno)
	}
	defer C.vb_act(c.lib.ackEvent, unsafe.Pointer(raw))
	params := (*C.struct_vb_conn_param)(unsafe.Pointer(&raw.param))
	event := CMEvent{
		Type:   CMEventType(raw.event),
		Status: int(raw.status),
		Route:  routeOf(C.vb_event_id(raw)),
		Params: CMParams{
			QP: uint32(params.qp_num), SRQ: params.srq != 0,
			ReadsIn: uint8(params.responder_resources), ReadsOut: uint8(params.initiator_depth),
			Retries: uint8(params.retry_count), RNRRetries: uint8(params.rnr_retry_count),
		},
	}
	if data := C.vb_event_data(raw); data != nil {
		event.Params.PrivateData = C.GoBytes(data, C.int(params.private_data_len))
	}
	subject := raw.id
	if event.Type == CMConnectRequest {
		subject, event.Request = raw.listen_id, c.adoptLocked(C.vb_event_id(raw))
	}
	if id, ok := c.ids[subject]; ok {
		event.ID = id
	}
	return event, nil
}

func (c *cmChannel) Close() error {
	if n := len(c.ids); n != 0 {
		return fmt.Errorf("close rdma_cm event channel: %d identifiers are open: %w", n, syscall.EBUSY)
	}
	C.vb_release(c.lib.destroyChannel, unsafe.Pointer(c.raw))
	c.raw = nil
	c.item.End()
	return nil
}
