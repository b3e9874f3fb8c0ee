package mem

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// A Node is the NUMA node to prefer for new pages. The zero Node prefers none.
type Node struct{ idPlusOne int }

func (n Node) id() (id int, ok bool) { return n.idPlusOne - 1, n.idPlusOne > 0 }

// DeviceNode is the node that the named RDMA device is attached to, or zero if that is not known.
func DeviceNode(name string) Node {
	return readNode(filepath.Join("/sys/class/infiniband", name, "device/numa_node"))
}

func readNode(path string) Node {
	text, err := os.ReadFile(path)
	if err != nil {
		return Node{}
	}
	id, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 16)
	if err != nil { // the kernel writes -1 for a device with no node
		return Node{}
	}
	return Node{int(id) + 1}
}
