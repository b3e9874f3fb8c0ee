package diagnose

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

const (
	deviceClass = "/sys/class/infiniband"
	verbsClass  = "/sys/class/infiniband_verbs"
)

// A Host is a machine as its files show it. The zero value is this one.
type Host struct {
	Root string // is put before every path
}

func (h Host) read(elem ...string) string {
	text, _ := os.ReadFile(h.Root + path.Join(elem...)) // what cannot be read is unknown
	return strings.TrimSpace(string(text))
}

// glob gives the last element of each path that matches.
func (h Host) glob(elem ...string) []string {
	names, _ := filepath.Glob(h.Root + path.Join(elem...)) // a bad pattern matches nothing
	for i, name := range names {
		names[i] = filepath.Base(name)
	}
	return names
}

// Devices names the RDMA devices that the kernel has.
func (h Host) Devices() []string { return h.glob(deviceClass, "*") }

// NUMANode gives the node to which a device is attached, or -1.
func (h Host) NUMANode(device string) int {
	node, err := strconv.Atoi(h.read(deviceClass, device, "device/numa_node"))
	if err != nil {
		return -1
	}
	return node
}

// rdmaModules pairs the driver of a NIC with the module that adds RDMA to it.
var rdmaModules = []struct{ card, rdma string }{
	{"mlx5_core", "mlx5_ib"}, {"mlx4_core", "mlx4_ib"}, {"ice", "irdma"}, {"bnxt_en", "bnxt_re"}, {"qede", "qedr"},
}

// Kernel reports a kernel that has no RDMA device, or no way for a program to reach one.
func (h Host) Kernel() *Problem {
	if devices := h.Devices(); len(devices) > 0 {
		if len(h.glob(verbsClass, "uverbs*")) > 0 {
			return nil
		}
		return &Problem{
			Cause:  fmt.Sprintf("the kernel has %s, but the module ib_uverbs is not loaded", strings.Join(devices, ", ")),
			Remedy: `run "sudo modprobe ib_uverbs"`,
		}
	}
	for _, m := range rdmaModules {
		cards := h.glob("/sys/bus/pci/drivers", m.card, "*:*")
		if len(cards) > 0 && len(h.glob("/sys/module", m.rdma)) == 0 {
			return &Problem{
				Cause:  fmt.Sprintf("the card at %s can do RDMA, but the module %s is not loaded", cards[0], m.rdma),
				Remedy: fmt.Sprintf(`run "sudo modprobe -a %s ib_uverbs"`, m.rdma),
			}
		}
	}
	return &Problem{
		Cause:  "the kernel has no RDMA device",
		Remedy: `to try RDMA without a card, run "sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev INTERFACE"`,
	}
}

// Access reports a device whose file this process cannot open.
func (h Host) Access(device string) *Problem {
	for _, node := range h.glob(verbsClass, "uverbs*") {
		if h.read(verbsClass, node, "ibdev") != device {
			continue
		}
		name := "/dev/infiniband/" + node
		file, err := os.OpenFile(h.Root+name, os.O_RDWR, 0)
		if err == nil {
			file.Close()
		}
		return accessProblem(device, name, err)
	}
	return nil
}

func accessProblem(device, name string, err error) *Problem {
	const container = `give a container the files with "--device /dev/infiniband" or an RDMA device plugin`
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return &Problem{
			Cause:  fmt.Sprintf("the kernel has %s, but its file %s is missing", device, name),
			Remedy: container + `, or on a host run "sudo udevadm trigger"`,
		}
	case errors.Is(err, syscall.EPERM):
		return &Problem{
			Cause:  fmt.Sprintf("this process's control group has no permission for %s, the file of %s", name, device),
			Remedy: container + `, or a systemd unit "DeviceAllow=char-infiniband_verbs rw"`,
		}
	case errors.Is(err, fs.ErrPermission):
		return &Problem{
			Cause:  fmt.Sprintf("user %d has no permission to open %s, the file of %s", os.Geteuid(), name, device),
			Remedy: fmt.Sprintf(`run "sudo chmod a+rw %s", and install the package rdma-core, whose udev rules do so at boot`, name),
		}
	}
	return nil
}

// Ports reports the first port of a device that Port finds fault with.
func (h Host) Ports(device string) *Problem {
	for _, name := range h.glob(deviceClass, device, "ports/*") {
		n, err := strconv.ParseUint(name, 10, 8)
		if err != nil {
			continue
		}
		if problem := h.Port(device, uint8(n)); problem != nil {
			return problem
		}
	}
	return nil
}

// Port reports a port that is not active.
func (h Host) Port(device string, port uint8) *Problem {
	dir := fmt.Sprintf("%s/%s/ports/%d", deviceClass, device, port)
	state := h.read(dir, "state") // as in "4: ACTIVE"
	switch {
	case state == "" || strings.Contains(state, "ACTIVE"):
		return nil
	case h.read(dir, "link_layer") == "Ethernet":
		link := h.Interface(device, port)
		return &Problem{
			Cause:  fmt.Sprintf("port %d of %s is down because its network interface is", port, device),
			Remedy: fmt.Sprintf(`run "sudo ip link set %s up", and check the cable`, link),
		}
	case strings.Contains(state, "DOWN"):
		return &Problem{
			Cause:  fmt.Sprintf("port %d of %s is down, in the physical state %q", port, device, h.read(dir, "phys_state")),
			Remedy: fmt.Sprintf(`check the cable and the switch port, then "ibstat %s %d"`, device, port),
		}
	}
	return &Problem{
		Cause:  fmt.Sprintf("port %d of %s has a link, but no subnet manager has configured it", port, device),
		Remedy: `run "sudo systemctl start opensm" on one host of the fabric`,
	}
}

// Interface names the network interface of an Ethernet port, or gives a placeholder for a command.
func (h Host) Interface(device string, port uint8) string {
	if name := h.read(deviceClass, device, "ports", fmt.Sprint(port), "gid_attrs/ndevs/0"); name != "" {
		return name
	}
	// A port that is down may have no GIDs. Soft-RoCE names its parent, and a NIC its interfaces.
	if name := h.read(deviceClass, device, "parent"); name != "" {
		return name
	}
	for _, name := range h.glob(deviceClass, device, "device/net/*") {
		if h.read(deviceClass, device, "device/net", name, "dev_port") == fmt.Sprint(port-1) {
			return name
		}
	}
	return "INTERFACE"
}
