package device

import (
	"github.com/verbena-rdma/verbena/ibv"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// Info describes a device and its limits.
type Info struct {
	Name     string
	Provider string // rdma-core's name for its driver, such as mlx5 or rxe; empty if unknown
	Firmware string
	GUID     uint64
	VendorID uint32
	PartID   uint32
	IWARP    bool // such a device can be queried, but its queue pairs cannot be connected

	Ports       int
	CompVectors int

	MaxQP            int
	MaxQPDepth       int
	MaxSGE           int // buffers in one request
	MaxCQEntries     int
	MaxSRQDepth      int // 0 if the device has no shared receive queues
	MaxSRQSGE        int
	MaxMRSize        uint64
	MaxReadsIn       int // reads and atomics that a queue pair serves at once
	MaxReadsOut      int // reads and atomics that a queue pair issues at once
	MaxMulticastSets int

	Capabilities Capability
}

func infoOf(a driver.DeviceAttr) Info {
	return Info{
		Name: a.Name, Provider: a.Provider, Firmware: a.Firmware, GUID: a.GUID, VendorID: a.VendorID, PartID: a.PartID,
		IWARP: a.IWARP, Ports: a.Ports, CompVectors: a.CompVectors,
		MaxQP: a.MaxQP, MaxQPDepth: a.MaxQPDepth, MaxSGE: a.MaxSGE, MaxCQEntries: a.MaxCQEntries,
		MaxSRQDepth: a.MaxSRQDepth, MaxSRQSGE: a.MaxSRQSGE, MaxMRSize: a.MaxMRSize,
		MaxReadsIn: a.MaxReadsIn, MaxReadsOut: a.MaxReadsOut, MaxMulticastSets: a.MaxMulticastSets,
		Capabilities: a.Capabilities,
	}
}

// A Capability is a set of the things that only some devices can do. [ibv.Capability] has its methods.
type Capability = ibv.Capability

// The capabilities.
const (
	// Atomics is compare-and-swap and fetch-and-add.
	Atomics = ibv.CapAtomics
	// MemoryWindows is type 2 memory windows.
	MemoryWindows = ibv.CapWindows
	// ExtendedQP is posting through the ibv_wr_* interface.
	ExtendedQP = ibv.CapExtendedQP
	// AtomicWrite is the native 8-byte atomic write, in both library and device.
	AtomicWrite = ibv.CapAtomicWrite
	// FlushVisibility is the native flush for visibility, in both library and device.
	FlushVisibility = ibv.CapFlushVisibility
	// FlushPersistence is the native flush for persistence, in both library and device.
	FlushPersistence = ibv.CapFlushPersistence
	// Multicast is UD multicast.
	Multicast = ibv.CapMulticast
)

// A Port describes a port at the moment of the query.
type Port struct {
	State      PortState
	LinkLayer  LinkLayer
	MTU        int // active, in bytes
	MaxMTU     int
	MaxMessage int64
	LID        uint16
	Gbps       float64 // 0 if unknown
}

func portOf(a driver.PortAttr) Port {
	return Port{
		State: a.State, LinkLayer: a.LinkLayer, MTU: a.MTU, MaxMTU: a.MaxMTU, MaxMessage: a.MaxMessage,
		LID: a.LID, Gbps: a.Gbps,
	}
}

// A PortState is the logical state of a port. It prints as its name.
type PortState = ibv.PortState

// The port states. Only an active port carries traffic.
const (
	PortDown   = ibv.PortDown
	PortInit   = ibv.PortInit
	PortArmed  = ibv.PortArmed
	PortActive = ibv.PortActive
)

// A LinkLayer is the kind of network that a port is on. It prints as its name.
type LinkLayer = ibv.LinkLayer

// The link layers. LinkSoft is that of the soft device.
const (
	LinkInfiniBand = ibv.LinkInfiniBand
	LinkEthernet   = ibv.LinkEthernet
	LinkSoft       = ibv.LinkSoft
)

// A GID is the global address of a port: an array of 16 bytes that prints, and marshals as text,
// like an IPv6 address. [ibv.GID] has its methods.
type GID = ibv.GID

// A GIDEntry is an occupied slot of a port's GID table. Its index changes with the host's
// addresses, so choose an entry by its content.
type GIDEntry struct {
	Index   int
	GID     GID
	Type    GIDType
	IfIndex int // of the network interface; 0 if there is none
}

// A GIDType is the protocol that a GID table entry selects. It prints as its name.
type GIDType = ibv.GIDType

// The GID types.
const (
	GIDInfiniBand = ibv.GIDInfiniBand
	GIDRoCEv1     = ibv.GIDRoCEv1
	GIDRoCEv2     = ibv.GIDRoCEv2
)
