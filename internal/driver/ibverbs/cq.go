//go:build linux

package ibverbs

/*
#cgo noescape vb_poll
#cgo nocallback vb_poll
#cgo noescape vb_arm
#cgo nocallback vb_arm
#cgo noescape vb_ack
#cgo nocallback vb_ack
#cgo noescape vb_events
#cgo nocallback vb_events
#include "call.h"
#include "datapath.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// usualBatch is the number of results that there is room for from the start.
const usualBatch = 64

// Soft-RoCE passes on the kernel's IB_WC_WITH_INVALIDATE, which is not the bit of IBV_WC_WITH_INV.
const kernelWCWithInvalidate = 1 << 2

// A cCompletion is laid out as a driver.WC is.
type cCompletion = C.struct_vb_completion

type compChannel struct {
	object
	device *device
	fd     int
	calls  callCount
	raised []C.uintptr_t

	// mu is held from taking events until they are counted, so that closing a CQ cannot miss one.
	mu  sync.Mutex
	cqs map[C.uintptr_t]*cq
}

func (d *device) CreateCompChannel() (driver.CompChannel, error) {
	ptr, errno := C.vb_make(d.lib.createCompChannel, d.ptr)
	if ptr == nil {
		return nil, failed("create completion channel", cause(errno))
	}
	c := &compChannel{
		object: newObject("completion channel", ptr, d.lib.destroyCompChannel),
		device: d,
		fd:     int((*C.struct_vb_comp_channel)(ptr).fd),
		raised: make([]C.uintptr_t, usualBatch),
		cqs:    map[C.uintptr_t]*cq{},
	}
	d.children.Add(1)
	d.calls.include(&c.calls)
	if err := syscall.SetNonblock(c.fd, true); err != nil {
		return nil, errors.Join(failed("create completion channel", err), c.Close())
	}
	return c, nil
}

func (c *compChannel) FD() int { return c.fd }

func (c *compChannel) Events(tags []uint32) (n int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.raised) < len(tags) {
		c.raised = make([]C.uintptr_t, len(tags))
	}
	for n < len(tags) {
		room := C.int(len(tags) - n)
		result := C.vb_events(c.calls.counter(), c.device.lib.getCQEvent, (*C.struct_vb_comp_channel)(c.ptr),
			&c.raised[0], room)
		for _, address := range c.raised[:result.count] {
			q := c.cqs[address]
			if q.closing { // ibv_destroy_cq waits for this
				C.vb_ack(c.calls.counter(), c.device.lib.ackCQEvents, q.raw, 1)
				continue
			}
			q.unacked.Add(1)
			tags[n] = q.tag
			n++
		}
		if result.error != 0 {
			return n, failed("read completion event", syscall.Errno(result.error))
		}
		if result.count < room {
			break
		}
	}
	return n, nil
}

func (c *compChannel) Close() error {
	if err := c.object.Close(); err != nil {
		return err
	}
	c.device.calls.retire(&c.calls)
	c.device.children.Add(-1)
	return nil
}

type cq struct {
	object
	raw     *C.struct_vb_cq
	device  *device
	channel *compChannel
	tag     uint32
	entries int
	poller  C.struct_vb_poller
	polled  []C.struct_vb_wc
	calls   callCount
	unacked atomic.Int64
	users   atomic.Int64 // the sides of queue pairs that complete here
	closing bool         // guarded by channel.mu
}

func (d *device) CreateCQ(config driver.CQConfig) (driver.CQ, error) {
	const action = "create completion queue"
	err := checkBounds(
		bound{"size", config.Entries, 1, d.attr.MaxCQEntries},
		bound{"completion vector", config.Vector, 0, max(d.attr.CompVectors, 1) - 1})
	if err != nil {
		return nil, failed(action, err)
	}
	var channelPtr unsafe.Pointer
	channel, ok := config.Channel.(*compChannel)
	if ok && channel.device == d {
		channelPtr = channel.ptr
	} else if config.Channel != nil {
		return nil, failed(action, invalid("the channel belongs to another context"))
	}
	raw, errno := C.vb_create_cq(d.lib.createCQ, d.ptr, C.int(config.Entries), C.uintptr_t(config.Tag),
		channelPtr, C.int(config.Vector))
	if raw == nil {
		return nil, failed(action, blameMemlock(cause(errno), queueBytes(config.Entries, 0)))
	}
	q := &cq{
		object: newObject("completion queue", unsafe.Pointer(raw), d.lib.destroyCQ),
		raw:    raw, device: d, channel: channel, tag: config.Tag, entries: int(raw.cqe),
		polled: make([]C.struct_vb_wc, usualBatch),
		poller: C.struct_vb_poller{poll: d.ops.poll_cq, cq: address(unsafe.Pointer(raw)), invalidated: C.VB_WC_WITH_INV},
	}
	if d.attr.Quirks.Has(driver.QuirkKernelInvalidateFlag) {
		q.poller.invalidated |= kernelWCWithInvalidate
	}
	if channel != nil {
		channel.mu.Lock()
		channel.cqs[q.address()] = q
		channel.mu.Unlock()
	}
	d.children.Add(1)
	d.calls.include(&q.calls)
	return q, nil
}

func (q *cq) Entries() int { return q.entries }

func (q *cq) Poll(wc []driver.WC) (int, bool, error) {
	n, err := q.Spin(wc, 1)
	return n, false, err
}

// Spin implements driver.Spinner.
func (q *cq) Spin(wc []driver.WC, tries int) (int, error) {
	if len(q.polled) < len(wc) {
		q.polled = make([]C.struct_vb_wc, len(wc))
	}
	to := (*cCompletion)(unsafe.Pointer(unsafe.SliceData(wc)))
	n := C.vb_poll(q.calls.counter(), &q.poller, unsafe.SliceData(q.polled), to, C.int(len(wc)), C.ptrdiff_t(tries))
	if n < 0 {
		return 0, fmt.Errorf("poll completion queue: provider code %d: %w", n, syscall.EIO)
	}
	return int(n), nil
}

func (q *cq) Arm(solicitedOnly bool) error {
	var only C.int
	if solicitedOnly {
		only = 1
	}
	if errno := C.vb_arm(q.calls.counter(), q.device.ops.req_notify_cq, q.raw, only); errno != 0 {
		return failed("arm completion queue", syscall.Errno(errno))
	}
	return nil
}

func (q *cq) Ack(events int) {
	// One ack too many would hang ibv_destroy_cq, as one too few does.
	if n := min(int64(events), q.unacked.Load()); n > 0 {
		C.vb_ack(q.calls.counter(), q.device.lib.ackCQEvents, q.raw, C.uint(n))
		q.unacked.Add(-n)
	}
}

func (q *cq) Close() error {
	if q.users.Load() != 0 {
		return q.busy("a queue pair uses it")
	}
	destroy := q.object.Close
	if q.channel != nil {
		destroy = q.leaveChannel
	}
	if err := destroy(); err != nil {
		return err
	}
	q.device.calls.retire(&q.calls)
	q.device.children.Add(-1)
	return nil
}

// leaveChannel destroys the queue while the channel goes on serving others. Events acknowledges,
// and does not report, any event that it takes for this queue meanwhile.
func (q *cq) leaveChannel() error {
	c, address := q.channel, q.address()
	c.mu.Lock()
	unacked := q.unacked.Load()
	q.closing = unacked == 0
	c.mu.Unlock()
	if unacked != 0 {
		return q.busy(fmt.Sprintf("%d events are unacknowledged", unacked))
	}
	err := q.object.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	q.closing = false
	if err == nil && c.cqs[address] == q { // a new queue may have the address already
		delete(c.cqs, address)
	}
	return err
}
