//go:build linux

package ibverbs

// #include "call.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// The kernel's IB_UVERBS_DEVICE_* flags, which libibverbs passes on without naming them.
const (
	deviceFlushGlobal     = 1 << 38
	deviceFlushPersistent = 1 << 39
	deviceAtomicWrite     = 1 << 40
)

// describe fills in the device's limits and capabilities.
func (d *device) describe() error {
	// In rdma-core 32, mlx4 and mlx5 store fields that lie beyond the size that they are given.
	var padded struct {
		attr C.struct_vb_device_attr_ex
		_    [1024]byte
	}
	ex := &padded.attr
	raw := &ex.orig_attr
	query := d.extended.query_device_ex
	if query == 0 || C.vb_query_device_ex(query, d.ptr, nil, ex, C.sizeof_struct_vb_device_attr_ex) != 0 {
		*ex = C.struct_vb_device_attr_ex{}
		result, errno := C.vb_act_with(d.lib.queryDevice, d.ptr, unsafe.Pointer(raw))
		if result != 0 {
			return failed("query device", resultError(result, errno))
		}
	}
	a := &d.attr
	a.Firmware = C.GoString(&raw.fw_ver[0])
	a.GUID = binary.BigEndian.Uint64(binary.NativeEndian.AppendUint64(nil, uint64(raw.node_guid)))
	a.VendorID, a.PartID = uint32(raw.vendor_id), uint32(raw.vendor_part_id)
	a.Provider = providerName(fileOf(d.ops.poll_cq), a.VendorID)
	a.Quirks = driver.QuirksOf(a.Provider, d.lib.release)
	a.Ports = int(raw.phys_port_cnt)
	a.MaxQP, a.MaxQPDepth, a.MaxSGE = int(raw.max_qp), int(raw.max_qp_wr), int(raw.max_sge)
	a.MaxCQEntries = int(raw.max_cqe)
	if raw.max_srq > 0 {
		a.MaxSRQDepth, a.MaxSRQSGE = int(raw.max_srq_wr), int(raw.max_srq_sge)
	}
	a.MaxMRSize = uint64(raw.max_mr_size)
	a.MaxReadsIn, a.MaxReadsOut = int(raw.max_qp_rd_atom), int(raw.max_qp_init_rd_atom)
	a.MaxMulticastSets = int(raw.max_mcast_grp)

	windows := d.ops.alloc_mw != 0 &&
		raw.device_cap_flags&(C.VB_DEVICE_MEM_WINDOW_TYPE_2A|C.VB_DEVICE_MEM_WINDOW_TYPE_2B) != 0
	a.Capabilities = when(raw.atomic_cap != C.VB_ATOMIC_NONE, driver.CapAtomics) |
		when(windows, driver.CapWindows|driver.CapWindowBounds|driver.CapPipelinedBinds) |
		when(raw.max_mcast_grp > 0, driver.CapMulticast)
	a.Capabilities &^= a.Quirks.Withheld()
	a.Capabilities |= d.extendedCapabilities(uint64(ex.device_cap_flags_ex))
	return nil
}

func when(condition bool, c driver.Capability) driver.Capability {
	if condition {
		return c
	}
	return 0
}

// extendedCapabilities finds what both the device and its provider have. A provider says so only
// by creating a queue pair, and does that without asking the kernel, so both are asked.
func (d *device) extendedCapabilities(deviceFlags uint64) (found driver.Capability) {
	if d.extended.create_qp_ex == 0 || d.attr.Quirks.Has(driver.QuirkNoBuilders) {
		return 0
	}
	if known, ok := d.lib.probed.Load(d.attr); ok {
		return known.(driver.Capability)
	}
	// A probe that lacks resources finds nothing, and leaves the caller's own calls to say why.
	domain, err := d.allocPD()
	if err != nil {
		return 0
	}
	defer domain.Close()
	queue, err := d.CreateCQ(driver.CQConfig{Entries: 2})
	if err != nil {
		return 0
	}
	defer queue.Close()
	config := driver.QPConfig{
		Type: driver.RC, SendCQ: queue, RecvCQ: queue, Extended: true,
		Caps: driver.QPCaps{SendDepth: 1, RecvDepth: 1, SendSGE: 1, RecvSGE: 1},
	}
	for _, candidate := range []driver.Capability{
		driver.CapExtendedQP,
		when(deviceFlags&deviceAtomicWrite != 0, driver.CapAtomicWrite),
		when(deviceFlags&deviceFlushGlobal != 0, driver.CapFlushVisibility) |
			when(deviceFlags&deviceFlushPersistent != 0, driver.CapFlushPersistence),
	} {
		if candidate == 0 {
			continue
		}
		q, err := domain.createQP(config, d.attr.Capabilities|found|candidate)
		if errors.Is(err, syscall.ENOMEM) {
			return found
		}
		if err == nil && q.Close() == nil {
			found |= candidate
		}
	}
	d.lib.probed.Store(d.attr, found)
	return found
}

func (d *device) queryPort(port uint8) (raw C.struct_vb_port_attr, err error) {
	if err := checkBounds(bound{"port", int(port), 1, d.attr.Ports}); err != nil {
		return raw, err
	}
	var result C.int
	var errno error
	if query := d.extended.query_port; query != 0 {
		result, errno = C.vb_query_port_ex(query, d.ptr, C.uint8_t(port), &raw, C.sizeof_struct_vb_port_attr)
	} else {
		result, errno = C.vb_query_port(d.lib.queryPort, d.ptr, C.uint8_t(port), &raw)
	}
	err = failed(fmt.Sprintf("query port %d", port), resultError(result, errno))
	if err == nil {
		d.gidSlots.Store(port, int(raw.gid_tbl_len))
	}
	return raw, err
}

func (d *device) Port(port uint8) (driver.PortAttr, error) {
	raw, err := d.queryPort(port)
	if err != nil {
		return driver.PortAttr{}, err
	}
	attr := driver.PortAttr{
		State:      driver.PortState(raw.state),
		LinkLayer:  driver.LinkInfiniBand, // also when unspecified
		MTU:        mtuBytes(raw.active_mtu),
		MaxMTU:     mtuBytes(raw.max_mtu),
		MaxMessage: int64(raw.max_msg_sz),
		LID:        uint16(raw.lid),
		Gbps:       portGbps(uint8(raw.active_width), uint8(raw.active_speed), uint32(raw.active_speed_ex)),
		NeedsGRH:   raw.flags&C.VB_QPF_GRH_REQUIRED != 0,
	}
	if raw.link_layer == C.VB_LINK_LAYER_ETHERNET {
		attr.LinkLayer = driver.LinkEthernet
	}
	return attr, nil
}

// portGbps is 0 for a code that it does not know. Speeds above NDR fit only the extended code, which older
// libraries and kernels leave at 0.
func portGbps(width, speed uint8, extendedSpeed uint32) float64 {
	lanes := map[uint8]float64{1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
	laneGbps := map[uint32]float64{1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, 128: 100, 256: 200}
	return lanes[width] * cmp.Or(laneGbps[extendedSpeed], laneGbps[uint32(speed)])
}
