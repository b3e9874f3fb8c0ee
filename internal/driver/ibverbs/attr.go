//go:build linux

package ibverbs

// #include "abi.h"
import "C"

import (
	"math"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func goGID(gid C.struct_vb_gid) driver.GID { return *(*driver.GID)(unsafe.Pointer(&gid)) }

func cGID(gid driver.GID) (raw C.struct_vb_gid) {
	*(*driver.GID)(unsafe.Pointer(&raw)) = gid
	return raw
}

func mtuBytes(code C.int) int {
	if code < C.VB_MTU_256 || code > C.VB_MTU_4096 {
		return 0
	}
	return 128 << code
}

func mtuCode(bytes int) (C.int, error) {
	for code := C.int(C.VB_MTU_256); code <= C.VB_MTU_4096; code++ {
		if mtuBytes(code) == bytes {
			return code, nil
		}
	}
	return 0, invalid("MTU is %d, and must be 256, 512, 1024, 2048 or 4096", bytes)
}

func setAddress(raw *C.struct_vb_ah_attr, a driver.Address) error {
	raw.port_num, raw.dlid, raw.sl = C.uint8_t(a.Port), C.uint16_t(a.LID), C.uint8_t(a.ServiceLevel)
	raw.static_rate, raw.src_path_bits = C.uint8_t(a.StaticRate), C.uint8_t(a.PathBits)
	if !a.Global {
		return nil
	}
	raw.is_global = 1
	raw.grh.dgid = cGID(a.GID)
	raw.grh.flow_label = C.uint32_t(a.FlowLabel)
	raw.grh.sgid_index = C.uint8_t(a.SourceIndex)
	raw.grh.hop_limit = C.uint8_t(a.HopLimit)
	raw.grh.traffic_class = C.uint8_t(a.TrafficClass)
	return checkBounds(bound{"GID index", a.SourceIndex, 0, math.MaxUint8})
}

func goAddress(raw *C.struct_vb_ah_attr) driver.Address {
	return driver.Address{
		Port:         uint8(raw.port_num),
		LID:          uint16(raw.dlid),
		ServiceLevel: uint8(raw.sl),
		Global:       raw.is_global != 0,
		GID:          goGID(raw.grh.dgid),
		SourceIndex:  int(raw.grh.sgid_index),
		HopLimit:     uint8(raw.grh.hop_limit),
		TrafficClass: uint8(raw.grh.traffic_class),
		FlowLabel:    uint32(raw.grh.flow_label),
		StaticRate:   uint8(raw.static_rate),
		PathBits:     uint8(raw.src_path_bits),
	}
}

func setQPAttr(raw *C.struct_vb_qp_attr, a driver.QPAttr, mask driver.QPMask) (err error) {
	raw.qp_state = C.int(a.State)
	raw.qp_access_flags = C.uint(a.Access)
	raw.pkey_index = C.uint16_t(a.PKeyIndex)
	raw.port_num = C.uint8_t(a.Port)
	raw.qkey = C.uint32_t(a.QKey)
	raw.timeout = C.uint8_t(a.Timeout)
	raw.retry_cnt = C.uint8_t(a.Retries)
	raw.rnr_retry = C.uint8_t(a.RNRRetries)
	raw.rq_psn = C.uint32_t(a.RecvPSN)
	raw.max_rd_atomic = C.uint8_t(a.MaxReadsOut)
	raw.min_rnr_timer = C.uint8_t(a.MinRNRTimer)
	raw.sq_psn = C.uint32_t(a.SendPSN)
	raw.max_dest_rd_atomic = C.uint8_t(a.MaxReadsIn)
	raw.dest_qp_num = C.uint32_t(a.DestQP)
	if mask&driver.AttrMTU != 0 {
		raw.path_mtu, err = mtuCode(a.MTU)
	}
	if err == nil && mask&driver.AttrPath != 0 {
		err = setAddress(&raw.ah_attr, a.Path)
	}
	return err
}

func goQPAttr(raw *C.struct_vb_qp_attr) driver.QPAttr {
	return driver.QPAttr{
		State:       driver.QPState(raw.qp_state),
		Access:      driver.Access(raw.qp_access_flags),
		PKeyIndex:   uint16(raw.pkey_index),
		Port:        uint8(raw.port_num),
		QKey:        uint32(raw.qkey),
		Path:        goAddress(&raw.ah_attr),
		MTU:         mtuBytes(raw.path_mtu),
		Timeout:     uint8(raw.timeout),
		Retries:     uint8(raw.retry_cnt),
		RNRRetries:  uint8(raw.rnr_retry),
		RecvPSN:     uint32(raw.rq_psn),
		MaxReadsOut: uint8(raw.max_rd_atomic),
		MinRNRTimer: uint8(raw.min_rnr_timer),
		SendPSN:     uint32(raw.sq_psn),
		MaxReadsIn:  uint8(raw.max_dest_rd_atomic),
		DestQP:      uint32(raw.dest_qp_num),
	}
}
