//go:build linux

package ibverbs

// #include "call.h"
import "C"

import (
	"encoding/binary"
	"fmt"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

type cGIDEntry = C.struct_vb_gid_entry

const gidEntrySize = C.sizeof_struct_vb_gid_entry

// gidTableLength queries the port only if nothing has yet, since that takes firmware commands.
func (d *device) gidTableLength(port uint8) (int, error) {
	if slots, ok := d.gidSlots.Load(port); ok {
		return slots.(int), nil
	}
	raw, err := d.queryPort(port)
	return int(raw.gid_tbl_len), err
}

func (d *device) GIDs(port uint8) ([]driver.GIDEntry, error) {
	slots, err := d.gidTableLength(port)
	if err != nil {
		return nil, err
	}
	table, err := d.allGIDs(slots)
	if err != nil {
		// On a kernel that cannot give the whole table, the library reads sysfs, and gives up at an entry
		// whose interface is in another network namespace.
		if table = d.readableGIDs(port, slots); table == nil {
			return nil, err
		}
	}
	var entries []driver.GIDEntry
	for _, entry := range table {
		if entry.port_num == C.uint32_t(port) {
			entries = append(entries, driver.GIDEntry{
				Index:   int(entry.gid_index),
				GID:     goGID(entry.gid),
				Type:    driver.GIDType(entry.gid_type),
				IfIndex: int(entry.ndev_ifindex),
			})
		}
	}
	return entries, nil
}

// allGIDs reads the tables of all ports in one call.
func (d *device) allGIDs(slots int) ([]cGIDEntry, error) {
	const most = 0xffff / gidEntrySize // the kernel takes the buffer's size in 16 bits
	table := make([]cGIDEntry, min(max(slots, 1)*d.attr.Ports, most))
	n := C.vb_query_gid_table(d.lib.queryGIDTable, d.ptr, &table[0], C.size_t(len(table)), 0, gidEntrySize)
	if n < 0 {
		return nil, failed("query GID table", syscall.Errno(-n))
	}
	return table[:n], nil
}

// readableGIDs reads a port's entries one by one, and leaves out those that are empty or refused.
func (d *device) readableGIDs(port uint8, slots int) (table []cGIDEntry) {
	var entry cGIDEntry
	for i := range slots {
		if C.vb_query_gid(d.lib.queryGID, d.ptr, C.uint32_t(port), C.uint32_t(i), &entry, 0, gidEntrySize) == 0 {
			table = append(table, entry)
		}
	}
	return table
}

func (d *device) PKeys(port uint8) ([]uint16, error) {
	raw, err := d.queryPort(port)
	if err != nil {
		return nil, err
	}
	keys := make([]uint16, raw.pkey_tbl_len)
	for i := range keys {
		var key [2]byte
		result, errno := C.vb_query_pkey(d.lib.queryPKey, d.ptr, C.uint8_t(port), C.int(i), unsafe.Pointer(&key))
		if result != 0 {
			return nil, failed(fmt.Sprintf("query partition key %d of port %d", i, port), cause(errno))
		}
		keys[i] = binary.BigEndian.Uint16(key[:])
	}
	return keys, nil
}
