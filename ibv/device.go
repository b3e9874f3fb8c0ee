package ibv

import (
	"github.com/verbena-rdma/verbena/internal/names"
)

// Capability is a set of the ways in which devices differ.
type Capability uint32

// The capabilities.
const (
	// CapAtomics is compare-and-swap and fetch-and-add.
	CapAtomics Capability = 1 << iota
	// CapWindows is type 2 memory windows.
	CapWindows
	// CapWindowBounds means that an access is checked against the window's range, and not only
	// against the region under it. Soft-RoCE lacks it.
	CapWindowBounds
	// CapExtendedQP is posting through the ibv_wr_* interface.
	CapExtendedQP
	// CapAtomicWrite is the native 8-byte atomic write, in both library and device.
	CapAtomicWrite
	// CapFlushVisibility is the native flush for visibility, in both library and device.
	CapFlushVisibility
	// CapFlushPersistence is the native flush for persistence. Registering memory for it can
	// still be refused.
	CapFlushPersistence
	// CapMulticast is UD multicast.
	CapMulticast
	// CapPipelinedBinds means that a bind may follow requests that are still in flight. Soft-RoCE
	// lacks it: it repeats the bind when it retransmits one of those, and the repeat fails.
	CapPipelinedBinds
)

var capabilityNames = []string{
	"atomics", "windows", "window-bounds", "extended-qp", "atomic-write",
	"flush-visibility", "flush-persistence", "multicast", "pipelined-binds",
}

// Has reports whether c holds all of want.
func (c Capability) Has(want Capability) bool { return c&want == want }

func (c Capability) String() string { return names.OfBits(uint32(c), capabilityNames) }

// PortState is the logical state of a port.
type PortState uint8

// The port states.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
)

func (s PortState) String() string {
	return names.OfValue(s, []string{"", "down", "init", "armed", "active", "active (deferred)"})
}

// LinkLayer is the kind of network that a port is on.
type LinkLayer uint8

// The link layers. LinkSoft is that of the soft device.
const (
	LinkInfiniBand LinkLayer = iota + 1
	LinkEthernet
	LinkSoft
)

func (l LinkLayer) String() string {
	return names.OfValue(l, []string{"", "InfiniBand", "Ethernet", "soft"})
}
