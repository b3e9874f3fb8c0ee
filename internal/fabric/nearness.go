package fabric

import (
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// newFarTest returns a function that reports whether the process may run on none of a device's local CPUs.
// A device is near if root, the host's file system, does not say.
func newFarTest(root fs.FS) func(device string) bool {
	allowed := sync.OnceValue(func() cpuList {
		status, _ := fs.ReadFile(root, "proc/self/status")
		_, rest, _ := strings.Cut(string(status), "\nCpus_allowed_list:")
		line, _, _ := strings.Cut(rest, "\n")
		return parseCPUList(line)
	})
	return func(device string) bool {
		text, _ := fs.ReadFile(root, "sys/class/infiniband/"+device+"/device/local_cpulist")
		local := parseCPUList(string(text))
		return local != nil && allowed() != nil && !local.overlaps(allowed())
	}
}

type (
	cpuList  []cpuRange
	cpuRange struct{ first, last uint64 }
)

// parseCPUList reads a list such as "0-15,32". It gives nil for one that is empty or malformed.
func parseCPUList(text string) (list cpuList) {
	for item := range strings.SplitSeq(strings.TrimSpace(text), ",") {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, errFirst := strconv.ParseUint(from, 10, 32)
		last, errLast := strconv.ParseUint(to, 10, 32)
		if errFirst != nil || errLast != nil || first > last {
			return nil
		}
		list = append(list, cpuRange{first, last})
	}
	return list
}

func (l cpuList) overlaps(other cpuList) bool {
	return slices.ContainsFunc(l, func(a cpuRange) bool {
		return slices.ContainsFunc(other, func(b cpuRange) bool { return a.first <= b.last && b.first <= a.last })
	})
}
