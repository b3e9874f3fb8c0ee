package mem

import (
	"errors"
	"math/bits"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/page"
	"github.com/verbena-rdma/verbena/internal/userns"
)

// mapAnonymous returns size bytes of data, and the mapping that they lie in. Data of a huge page or
// more starts on one; the slack round it is never touched, and so costs only address space.
func mapAnonymous(size int, node Node) (data, mapping []byte, err error) {
	slack := 0
	if size >= hugePage {
		slack = hugePage
	}
	mapping, err = page.MapPrivate(size + slack)
	if err != nil {
		return nil, nil, err
	}
	// Go forks without sharing memory for a child in a new user namespace. An old kernel then makes pinned
	// pages copy-on-write, and our next store would leave the device with the child's page.
	if err := page.Advise(mapping, unix.MADV_DONTFORK); err != nil {
		return nil, nil, errors.Join(err, unmap(mapping))
	}
	data = mapping
	if slack > 0 {
		data = mapping[-Addr(mapping)%hugePage:][:size:size]
		_ = page.Advise(data, unix.MADV_HUGEPAGE) // only a hint, which saves page faults
	}
	if id, ok := node.id(); ok {
		preferNode(data, id)
	}
	return data, mapping, nil
}

// preferNode asks for data's pages to come from a NUMA node. A refusal costs only speed, and is
// usual in a container.
func preferNode(data []byte, id int) {
	const mpolPreferred = 1
	mask := make([]uint, id/bits.UintSize+1)
	mask[id/bits.UintSize] = 1 << (id % bits.UintSize)
	maskBits := len(mask)*bits.UintSize + 1 // the kernel reads one bit less than it is told
	_, _, _ = unix.Syscall6(unix.SYS_MBIND, uintptr(Addr(data)), uintptr(len(data)), mpolPreferred,
		uintptr(unsafe.Pointer(&mask[0])), uintptr(maskBits), 0)
}

func unmap(data []byte) error { return page.Unmap(data) }

// MemlockLimit is how many bytes this process may pin. It is not ok if there is no limit.
func MemlockLimit() (limit uint64, ok bool) {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if unix.Capget(&header, &sets[0]) == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && !userns.Inside(false) {
		return 0, false
	}
	var rlimit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &rlimit) != nil {
		return 0, false
	}
	return rlimit.Cur, rlimit.Cur != unix.RLIM_INFINITY
}
