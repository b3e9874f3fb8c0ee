package device

import "github.com/verbena-rdma/verbena/internal/driver"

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

// A Capability is a set of the things that only some devices can do. Its method Has reports
// whether it includes another set, and it prints as a list of names.
type Capability = driver.Capability

// The capabilities.
const (
	// Atomics is compare-and-swap and fetch-and-add.
	Atomics = driver.CapAtomics
	// MemoryWindows is type 2 memory windows.
	MemoryWindows = driver.CapWindows
	// ExtendedQP is posting through the ibv_wr_* interface.
	ExtendedQP = driver.CapExtendedQP
	// AtomicWrite is the native 8-byte atomic write, in both library and device.
	AtomicWrite = driver.CapAtomicWrite
	// FlushVisibility is the native flush for visibility, in both library and device.
	FlushVisibility = driver.CapFlushVisibility
	// FlushPersistence is the native flush for persistence, in both library and device.
	FlushPersistence = driver.CapFlushPersistence
	// Multicast is UD multicast.
	Multicast = driver.CapMulticast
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
type PortState = driver.PortState

// The port states. Only an active port carries traffic.
const (
	PortDown   = driver.PortDown
	PortInit   = driver.PortInit
	PortArmed  = driver.PortArmed
	PortActive = driver.PortActive
)

// A LinkLayer is the kind of network that a port is on. It prints as its name.
type LinkLayer = driver.LinkLayer

// The link layers. LinkSoft is that of the built-in device.
const (
	LinkInfiniBand = driver.LinkInfiniBand
	LinkEthernet   = driver.LinkEthernet
	LinkSoft       = driver.LinkSoft
)

// A GID is the global address of a port: an array of 16 bytes that prints, and marshals as text,
// like an IPv6 address. Its method Addr gives it as a netip.Addr.
type GID = driver.GID

// A GIDEntry is an occupied slot of a port's GID table. Its index changes with the host's
// addresses, so choose an entry by its content.
type GIDEntry struct {
	Index   int
	GID     GID
	Type    GIDType
	IfIndex int // of the network interface; 0 if there is none
}

// A GIDType is the protocol that a GID table entry selects. It prints as its name.
type GIDType = driver.GIDType

// The GID types.
const (
	GIDInfiniBand = driver.GIDInfiniBand
	GIDRoCEv1     = driver.GIDRoCEv1
	GIDRoCEv2     = driver.GIDRoCEv2
)
