//go:build linux

package ibverbs

/*
#include "call.h"
#include "cmabi.h"

VB_CALLER(int, act_on_int, (void *id, int value), id, value)
VB_CALLER(int, set_option, (void *id, int level, int name, void *value, size_t size), id, level, name, value, size)
VB_CALLER(int, resolve_addr, (void *id, void *local, void *remote, int ms), id, local, remote, ms)
VB_CALLER(int, init_qp_attr, (void *id, struct vb_qp_attr *attr, int *mask), id, attr, mask)
VB_CALLER(int, reject, (void *id, void *data, uint8_t size), id, data, size)

// The pointer to the data is stored here, since Go may not pass a struct that holds one.
static int vb_offer(uintptr_t function, void *id, struct vb_conn_param *params, void *data) {
	params->private_data = (uintptr_t)data;
	return vb_act_with(function, id, params);
}

static const char *vb_device_name(struct vb_cm_id *id) {
	return id->verbs ? ((struct vb_device *)((struct vb_context *)id->verbs)->device)->name : "";
}
*/
import "C"

import (
	"encoding/binary"
	"math"
	"net"
	"net/netip"
	"strconv"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

type cmID struct {
	object
	channel *cmChannel
}

func (id *cmID) SetTOS(tos uint8) error {
	result, errno := C.vb_set_option(id.channel.lib.setOption, id.ptr, C.VB_RDMA_OPTION_ID, C.VB_RDMA_OPTION_ID_TOS,
		unsafe.Pointer(&tos), 1)
	return failed("set type of service", resultError(result, errno))
}

func (id *cmID) Listen(local netip.AddrPort, backlog int) (netip.AddrPort, error) {
	address, err := cSockaddr(local)
	if err != nil {
		return local, err
	}
	if result, errno := C.vb_act_with(id.channel.lib.bindAddr, id.ptr, address); result != 0 {
		return local, failed("bind", cause(errno))
	}
	bound := routeOf((*C.struct_vb_cm_id)(id.ptr)).Local
	result, errno := C.vb_act_on_int(id.channel.lib.listen, id.ptr, C.int(min(backlog, math.MaxInt32)))
	return bound, resultError(result, errno)
}

func milliseconds(d time.Duration) C.int { return C.int(min(max(d.Milliseconds(), 1), math.MaxInt32)) }

func (id *cmID) ResolveAddr(local, remote netip.AddrPort, timeout time.Duration) error {
	from, err := cSockaddr(local)
	if err != nil {
		return err
	}
	to, err := cSockaddr(remote)
	if err != nil {
		return err
	}
	result, errno := C.vb_resolve_addr(id.channel.lib.resolveAddr, id.ptr, from, to, milliseconds(timeout))
	return failed("resolve address", resultError(result, errno))
}

func (id *cmID) ResolveRoute(timeout time.Duration) error {
	result, errno := C.vb_act_on_int(id.channel.lib.resolveRoute, id.ptr, milliseconds(timeout))
	return failed("resolve route", resultError(result, errno))
}

func (id *cmID) QPAttr(state driver.QPState) (driver.QPAttr, error) {
	var raw C.struct_vb_qp_attr
	var mask C.int
	raw.qp_state = C.int(state)
	result, errno := C.vb_init_qp_attr(id.channel.lib.initQPAttr, id.ptr, &raw, &mask)
	return goQPAttr(&raw), failed("get the attributes for "+state.String(), resultError(result, errno))
}

func privateData(data []byte) (unsafe.Pointer, C.uint8_t, error) {
	if len(data) == 0 {
		return nil, 0, nil
	}
	// A copy, because data may lie inside an object that holds pointers.
	data = append([]byte(nil), data...)
	return unsafe.Pointer(&data[0]), C.uint8_t(len(data)), checkBounds(bound{"private data", len(data), 0, math.MaxUint8})
}

func (id *cmID) offer(call function, p CMParams) error {
	data, size, err := privateData(p.PrivateData)
	if err != nil {
		return err
	}
	var raw C.struct_vb_conn_param
	raw.private_data_len, raw.qp_num, raw.flow_control = size, C.uint32_t(p.QP), 1
	raw.responder_resources, raw.initiator_depth = C.uint8_t(p.ReadsIn), C.uint8_t(p.ReadsOut)
	raw.retry_count, raw.rnr_retry_count = C.uint8_t(p.Retries), C.uint8_t(p.RNRRetries)
	if p.SRQ {
		raw.srq = 1
	}
	result, errno := C.vb_offer(call, id.ptr, &raw, data)
	return resultError(result, errno)
}

func (id *cmID) Connect(p CMParams) error { return id.offer(id.channel.lib.connect, p) }

func (id *cmID) Accept(p CMParams) error { return id.offer(id.channel.lib.accept, p) }

func (id *cmID) Reject(reason []byte) error {
	data, size, err := privateData(reason)
	if err != nil {
		return err
	}
	result, errno := C.vb_reject(id.channel.lib.reject, id.ptr, data, size)
	return resultError(result, errno)
}

func (id *cmID) act(call function) error {
	result, errno := C.vb_act(call, id.ptr)
	return resultError(result, errno)
}

func (id *cmID) Establish() error { return failed("establish", id.act(id.channel.lib.establish)) }

func (id *cmID) Disconnect() error { return id.act(id.channel.lib.disconnect) }

func (id *cmID) Close() error {
	id.channel.mu.Lock()
	delete(id.channel.ids, id.address())
	id.channel.mu.Unlock()
	return id.object.Close()
}

func routeOf(raw *C.struct_vb_cm_id) CMRoute {
	return CMRoute{
		Local:  goSockaddr(unsafe.Pointer(&raw.route.addr.src_storage)),
		Remote: goSockaddr(unsafe.Pointer(&raw.route.addr.dst_storage)),
		Device: C.GoString(C.vb_device_name(raw)),
		Port:   uint8(raw.port_num),
	}
}

// swap16 converts between host and network order.
func swap16(value uint16) uint16 {
	return binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, value))
}

// cSockaddr is nil for the zero address.
func cSockaddr(a netip.AddrPort) (unsafe.Pointer, error) {
	ip := a.Addr().Unmap()
	switch {
	case !ip.IsValid():
		return nil, nil
	case ip.Is4():
		return unsafe.Pointer(&unix.RawSockaddrInet4{Family: unix.AF_INET, Port: swap16(a.Port()), Addr: ip.As4()}), nil
	}
	scope, err := strconv.ParseUint(ip.Zone(), 10, 32)
	if err != nil && ip.Zone() != "" {
		link, err := net.InterfaceByName(ip.Zone())
		if err != nil {
			return nil, failed("zone "+ip.Zone(), err)
		}
		scope = uint64(link.Index)
	}
	return unsafe.Pointer(&unix.RawSockaddrInet6{
		Family: unix.AF_INET6, Port: swap16(a.Port()), Addr: ip.As16(), Scope_id: uint32(scope),
	}), nil
}

func goSockaddr(storage unsafe.Pointer) netip.AddrPort {
	switch v4, v6 := (*unix.RawSockaddrInet4)(storage), (*unix.RawSockaddrInet6)(storage); v4.Family {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4(v4.Addr), swap16(v4.Port))
	case unix.AF_INET6:
		ip := netip.AddrFrom16(v6.Addr)
		if ip.IsLinkLocalUnicast() && v6.Scope_id != 0 {
			ip = ip.WithZone(strconv.FormatUint(uint64(v6.Scope_id), 10))
		}
		return netip.AddrPortFrom(ip, swap16(v6.Port))
	}
	return netip.AddrPort{}
}
