//go:build linux

package ibverbs

// #include "call.h"
import "C"

import (
	"fmt"
	"runtime"
	"runtime/cgo"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

type pd struct {
	object
	device *device
}

func (d *device) AllocPD() (driver.PD, error) {
	p, err := d.allocPD()
	if err != nil {
		return nil, err
	}
	return p, nil
}

func (d *device) allocPD() (*pd, error) {
	ptr, errno := C.vb_make(d.lib.allocPD, d.ptr)
	if ptr == nil {
		return nil, failed("allocate protection domain", cause(errno))
	}
	d.children.Add(1)
	return &pd{newObject("protection domain", ptr, d.lib.deallocPD), d}, nil
}

func (p *pd) Close() error {
	if err := p.object.Close(); err != nil {
		return err
	}
	p.device.children.Add(-1)
	return nil
}

type mr struct {
	object
	lkey, rkey uint32
	// pin is a *runtime.Pinner that holds the memory, if that is on Go's heap. The handle keeps it
	// alive for as long as the device can reach the memory, even if the region is forgotten.
	pin cgo.Handle
}

func (p *pd) Register(memory []byte, access driver.Access) (driver.MR, error) {
	if len(memory) == 0 {
		return nil, invalid("register memory: the range is empty")
	}
	pin := new(runtime.Pinner)
	pin.Pin(&memory[0])
	start, length := uint64(uintptr(unsafe.Pointer(&memory[0]))), uint64(len(memory))
	raw, errno := C.vb_reg_mr(p.device.lib.regMR, p.ptr, C.uintptr_t(start), C.size_t(length),
		C.uint64_t(start), C.uint(access))
	if raw == nil {
		pin.Unpin()
		return nil, fmt.Errorf("register %d bytes with rights (%v): %w", length, access,
			blameMemlock(cause(errno), pageBytes(start, length)))
	}
	region := newObject("memory region", unsafe.Pointer(raw), p.device.lib.deregMR)
	return &mr{region, uint32(raw.lkey), uint32(raw.rkey), cgo.NewHandle(pin)}, nil
}

func (m *mr) LKey() uint32 { return m.lkey }

func (m *mr) RKey() uint32 { return m.rkey }

func (m *mr) Close() error {
	if err := m.object.Close(); err != nil {
		return err
	}
	m.pin.Value().(*runtime.Pinner).Unpin()
	m.pin.Delete()
	return nil
}

type window struct {
	object
	rkey uint32
}

func (p *pd) AllocWindow() (driver.Window, error) {
	const action = "allocate memory window"
	d := p.device
	if !d.attr.Capabilities.Has(driver.CapWindows) {
		return nil, failed(action, syscall.EOPNOTSUPP)
	}
	ptr, errno := C.vb_alloc_mw(d.ops.alloc_mw, p.ptr, C.VB_MW_TYPE_2)
	if ptr == nil {
		return nil, failed(action, cause(errno))
	}
	return &window{newObject("memory window", ptr, d.ops.dealloc_mw), uint32((*C.struct_vb_mw)(ptr).rkey)}, nil
}

func (w *window) RKey() uint32 { return w.rkey }

// rekey records a posted bind. The provider names the window by this key in the next one.
func (w *window) rekey(key uint32) {
	w.rkey = key
	(*C.struct_vb_mw)(w.ptr).rkey = C.uint32_t(key)
}

type ah struct{ object }

func (p *pd) CreateAH(address driver.Address) (driver.AH, error) {
	const action = "create address handle"
	var attr C.struct_vb_ah_attr
	if err := setAddress(&attr, address); err != nil {
		return nil, failed(action, err)
	}
	ptr, errno := C.vb_make_with(p.device.lib.createAH, p.ptr, unsafe.Pointer(&attr))
	if ptr == nil {
		return nil, failed(action, cause(errno))
	}
	return &ah{newObject("address handle", ptr, p.device.lib.destroyAH)}, nil
}

func (p *pd) ReplyAddress(wc driver.WC, grh []byte, port uint8) (driver.Address, error) {
	const action = "find a datagram's sender"
	if len(grh) < driver.GRHSize {
		return driver.Address{}, invalid("%s: the header has %d of %d bytes", action, len(grh), driver.GRHSize)
	}
	var header [driver.GRHSize / 8]uint64 // aligned as the library expects
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&header)), driver.GRHSize), grh)
	raw := C.struct_vb_wc{
		wc_flags: C.uint(wc.Flags), src_qp: C.uint32_t(wc.SourceQP), slid: C.uint16_t(wc.SourceLID),
		sl: C.uint8_t(wc.ServiceLevel), dlid_path_bits: C.uint8_t(wc.PathBits),
	}
	var attr C.struct_vb_ah_attr
	d := p.device
	result, errno := C.vb_init_ah_from_wc(d.lib.initAHFromWC, d.ptr, C.uint8_t(port), &raw,
		unsafe.Pointer(&header), &attr)
	if result != 0 {
		return driver.Address{}, failed(action, cause(errno))
	}
	return goAddress(&attr), nil
}
