//go:build linux

package ibverbs

/*
#include "call.h"

enum { VB_ABOUT_PORT, VB_ABOUT_QP, VB_ABOUT_CQ, VB_ABOUT_SRQ };

// vb_subject reads what an event concerns. The object cannot be destroyed before the event's ack.
static uint32_t vb_subject(struct vb_async_event *event, int about) {
	switch (about) {
	case VB_ABOUT_PORT: return event->element.port;
	case VB_ABOUT_QP: return ((struct vb_qp *)event->element.object)->qp_num;
	case VB_ABOUT_CQ: return ((struct vb_cq *)event->element.object)->cq_context;
	case VB_ABOUT_SRQ: return ((struct vb_srq *)event->element.object)->srq_context;
	}
	return 0;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// withDevices calls use with the devices present, which are valid until it returns.
func (l *library) withDevices(use func([]*C.struct_vb_device) error) error {
	var count C.int
	list, errno := C.vb_make(l.getDeviceList, unsafe.Pointer(&count))
	switch {
	case list != nil:
		defer C.vb_release(l.freeDeviceList, list)
		return use(unsafe.Slice((**C.struct_vb_device)(list), count))
	case errors.Is(errno, syscall.ENOSYS): // the kernel has no RDMA support
		return use(nil)
	}
	return failed("list RDMA devices", cause(errno))
}

func deviceNames(devices []*C.struct_vb_device) []string {
	var names []string
	for _, dev := range devices {
		names = append(names, C.GoString(&dev.name[0]))
	}
	return names
}

// List names the devices present. The error matches driver.ErrNoLibrary if libibverbs is missing.
func (d Driver) List() (names []string, err error) {
	l, err := d.load()
	if err != nil {
		return nil, err
	}
	err = l.withDevices(func(devices []*C.struct_vb_device) error {
		names = deviceNames(devices)
		return nil
	})
	return names, err
}

// Open opens a new context. The error matches driver.ErrNoDevice if there is no such device.
func (d Driver) Open(name string) (opened driver.Device, err error) {
	l, err := d.load()
	if err != nil {
		return nil, err
	}
	err = l.withDevices(func(devices []*C.struct_vb_device) (err error) {
		names := deviceNames(devices)
		for i := range names {
			if names[i] == name {
				opened, err = l.open(devices[i])
				return err
			}
		}
		if names == nil {
			return fmt.Errorf("%w: this host has none", driver.ErrNoDevice)
		}
		return fmt.Errorf("%w of that name: this host has %s", driver.ErrNoDevice, strings.Join(names, ", "))
	})
	return opened, failed(fmt.Sprintf("open device %q", name), err)
}

type device struct {
	object
	lib      *library
	ops      C.struct_vb_context_ops
	extended C.struct_vb_extended_context // all zero if the provider has no extended operations
	asyncFD  int
	attr     driver.DeviceAttr
	children atomic.Int64 // the library would close the context under them
	gidSlots sync.Map     // the length of each port's GID table, which is fixed: uint8 to int
	calls    callTotal
}

func (l *library) open(dev *C.struct_vb_device) (driver.Device, error) {
	ptr, errno := C.vb_make(l.openDevice, unsafe.Pointer(dev))
	if ptr == nil {
		return nil, blameMemlock(cause(errno), queueBytes(0, 0))
	}
	context := (*C.struct_vb_context)(ptr)
	d := &device{
		object:  newObject("device context", ptr, l.closeDevice),
		lib:     l,
		ops:     context.ops,
		asyncFD: int(context.async_fd),
	}
	if context.abi_compat == ^C.uintptr_t(0) {
		extended := (*C.struct_vb_extended_context)(unsafe.Add(ptr, -int(unsafe.Offsetof(d.extended.context))))
		if extended.sz >= C.sizeof_struct_vb_extended_context {
			d.extended.query_device_ex, d.extended.create_qp_ex = extended.query_device_ex, extended.create_qp_ex
			d.extended.query_port = extended.query_port
		}
	}
	d.attr = driver.DeviceAttr{
		Name:        C.GoString(&dev.name[0]),
		IWARP:       dev.transport_type == C.VB_TRANSPORT_IWARP,
		CompVectors: int(context.num_comp_vectors),
	}
	if err := errors.Join(syscall.SetNonblock(d.asyncFD, true), d.describe()); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *device) Attr() driver.DeviceAttr { return d.attr }

func (d *device) AsyncFD() int { return d.asyncFD }

func (d *device) NextEvent() (driver.Event, bool, error) {
	var raw C.struct_vb_async_event
	if result, errno := C.vb_act_with(d.lib.getAsyncEvent, d.ptr, unsafe.Pointer(&raw)); result != 0 {
		if errors.Is(errno, syscall.EAGAIN) {
			return driver.Event{}, false, nil
		}
		return driver.Event{}, false, failed("read async event", cause(errno))
	}
	defer C.vb_release(d.lib.ackAsyncEvent, unsafe.Pointer(&raw))
	event := driver.Event{Type: driver.EventType(raw.event_type)}
	switch event.Type {
	case driver.EventCQError:
		event.Tag = uint32(C.vb_subject(&raw, C.VB_ABOUT_CQ))
	case driver.EventSRQError, driver.EventSRQLimit:
		event.Tag = uint32(C.vb_subject(&raw, C.VB_ABOUT_SRQ))
	case driver.EventQPFatal, driver.EventQPRequestError, driver.EventQPAccessError,
		driver.EventEstablished, driver.EventSQDrained, driver.EventPathMigrated,
		driver.EventPathMigrationError, driver.EventLastWQEReached:
		event.QP = uint32(C.vb_subject(&raw, C.VB_ABOUT_QP))
	case driver.EventPortActive, driver.EventPortError, driver.EventLIDChange, driver.EventPKeyChange,
		driver.EventSMChange, driver.EventClientReregister, driver.EventGIDChange:
		event.Port = uint8(C.vb_subject(&raw, C.VB_ABOUT_PORT))
	}
	return event, true, nil
}

// Calls implements driver.CallCounter.
func (d *device) Calls() uint64 { return d.calls.sum() }

func (d *device) Close() error {
	if n := d.children.Load(); n != 0 {
		return d.busy(fmt.Sprintf("%d protection domains, completion queues or channels are open", n))
	}
	return d.object.Close()
}
