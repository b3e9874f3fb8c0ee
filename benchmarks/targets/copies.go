package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"strings"

	"github.com/verbena-rdma/verbena/benchmarks/targets/lockstep/plan"
)

// A spot is a place in memory, which has one name however many processes map it.
type spot struct {
	pid    int    // 0 if it is shared
	file   string // device and inode, if it is shared
	offset uint64 // in the file, or else the address
}

// findMarker gives the spots of a process that hold the marker, by address. It leaves out the
// model's shared memory, which stands for the wire.
func findMarker(pid int) (map[uintptr]spot, error) {
	proc := fmt.Sprint("/proc/", pid)
	maps, err := os.ReadFile(proc + "/maps")
	if err != nil {
		return nil, err
	}
	memory, err := os.Open(proc + "/mem")
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	pages, err := os.Open(proc + "/pagemap")
	if err != nil {
		return nil, err
	}
	defer pages.Close()

	found := make(map[uintptr]spot)
	for line := range strings.Lines(string(maps)) {
		var start, end, offset uint64
		var rights, device, inode string
		if _, err := fmt.Sscanf(line, "%x-%x %s %x %s %s", &start, &end, &rights, &offset, &device, &inode); err != nil {
			return nil, fmt.Errorf("%s/maps: %w", proc, err)
		}
		shared := strings.HasSuffix(rights, "s")
		if !shared && !strings.HasPrefix(rights, "rw") || rights[0] != 'r' || strings.HasSuffix(line, "/world\n") {
			continue
		}
		addresses, err := searchResident(memory, pages, start, end)
		if err != nil {
			return nil, err
		}
		for _, address := range addresses {
			found[uintptr(address)] = spot{pid: pid, offset: address}
			if shared {
				found[uintptr(address)] = spot{file: device + " " + inode, offset: offset + address - start}
			}
		}
	}
	return found, nil
}

// searchResident looks for the marker in those pages of a range that the process has touched.
func searchResident(memory, pages *os.File, start, end uint64) (addresses []uint64, err error) {
	const entrySize, presentBit = 8, 1 << 63
	marker, pageSize := make([]byte, plan.MarkerSize), uint64(os.Getpagesize())
	plan.WriteMarker(marker)
	entries := make([]byte, (end-start)/pageSize*entrySize)
	if _, err := pages.ReadAt(entries, int64(start/pageSize*entrySize)); err != nil {
		return nil, err
	}
	window := make([]byte, pageSize+plan.MarkerSize-1) // a marker may run into the next page
	for page := start; page < end; page, entries = page+pageSize, entries[entrySize:] {
		if binary.LittleEndian.Uint64(entries)&presentBit == 0 {
			continue
		}
		n, err := memory.ReadAt(window[:min(uint64(len(window)), end-page)], int64(page))
		if uint64(n) < pageSize {
			return nil, err
		}
		for at := 0; ; at++ {
			i := bytes.Index(window[at:n], marker)
			if i < 0 {
				break
			}
			at += i
			addresses = append(addresses, page+uint64(at))
		}
	}
	return addresses, nil
}

// countCopies shares out the spots that hold a message, other than the one where it was written.
// What both ends have mapped is the sender's. It reports whether the receiver has the message at all.
func countCopies(original uintptr, sender, receiver map[uintptr]spot) (bySender, byReceiver int, arrived bool) {
	seen := make(map[spot]bool)
	if written, ok := sender[original]; ok {
		seen[written] = true
	}
	fresh := func(spots map[uintptr]spot) (n int) {
		for _, s := range spots {
			if !seen[s] {
				seen[s] = true
				n++
			}
		}
		return n
	}
	bySender = fresh(sender)
	return bySender, fresh(receiver), len(receiver) > 0
}
