package driver

import (
	"fmt"
	"net/netip"
	"strings"
)

// DeviceAttr describes a device and its limits.
type DeviceAttr struct {
	Name     string
	Provider string // rdma-core's name for the device's driver, such as mlx5 or rxe; empty if unknown
	Firmware string
	GUID     uint64
	VendorID uint32
	PartID   uint32
	IWARP    bool

	Ports       int
	CompVectors int

	MaxQP            int
	MaxQPDepth       int
	MaxSGE           int
	MaxCQEntries     int
	MaxSRQDepth      int // 0 if the device has no shared receive queues
	MaxSRQSGE        int
	MaxMRSize        uint64
	MaxReadsIn       int // reads and atomics that a queue pair serves at once
	MaxReadsOut      int // reads and atomics that a queue pair issues at once
	MaxMulticastSets int

	Capabilities Capability
	Quirks       Quirk
}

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

func (c Capability) String() string { return bitNames(uint32(c), capabilityNames) }

func bitNames(bits uint32, names []string) string {
	var set []string
	for i, name := range names {
		if bits&(1<<i) != 0 && name != "" {
			set = append(set, name)
			bits &^= 1 << i
		}
	}
	if bits != 0 {
		set = append(set, fmt.Sprintf("%#x", bits))
	}
	if set == nil {
		return "none"
	}
	return strings.Join(set, ", ")
}

func enumName[T ~uint8 | ~uint32](value T, names []string) string {
	if uint64(value) < uint64(len(names)) && names[value] != "" {
		return names[value]
	}
	return fmt.Sprintf("unknown (%d)", uint32(value))
}

// PortAttr describes a port.
type PortAttr struct {
	State      PortState
	LinkLayer  LinkLayer
	MTU        int // active, in bytes
	MaxMTU     int
	MaxMessage int64
	LID        uint16
	Gbps       float64 // width times speed; 0 if unknown
	NeedsGRH   bool    // every address must be Global, even within an InfiniBand subnet
}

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
	return enumName(s, []string{"", "down", "init", "armed", "active", "active (deferred)"})
}

// LinkLayer is the kind of network that a port is on.
type LinkLayer uint8

// The link layers. LinkSoft is that of the built-in device.
const (
	LinkInfiniBand LinkLayer = iota + 1
	LinkEthernet
	LinkSoft
)

func (l LinkLayer) String() string {
	return enumName(l, []string{"", "InfiniBand", "Ethernet", "soft"})
}

// A GID is the global address of a port.
type GID [16]byte

// Addr is the GID as an IP address, unmapped if it holds an IPv4 one.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

func (g GID) String() string { return netip.AddrFrom16(g).String() }

// MarshalText writes the GID as an IPv6 address.
func (g GID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText reads an IPv6 or IPv4 address.
func (g *GID) UnmarshalText(text []byte) error {
	addr, err := netip.ParseAddr(string(text))
	if err != nil {
		return fmt.Errorf("GID: %w", err)
	}
	*g = addr.As16()
	return nil
}

// GIDType is the protocol that a GID table entry selects.
type GIDType uint8

// The GID types.
const (
	GIDInfiniBand GIDType = iota
	GIDRoCEv1
	GIDRoCEv2
)

func (t GIDType) String() string { return enumName(t, []string{"InfiniBand", "RoCE v1", "RoCE v2"}) }

// A GIDEntry is an occupied slot of a port's GID table.
type GIDEntry struct {
	Index   int
	GID     GID
	Type    GIDType
	IfIndex int // of the network interface; 0 if there is none
}

// An Address is the path to a remote port.
type Address struct {
	Port         uint8 // local
	LID          uint16
	ServiceLevel uint8
	Global       bool // whether the fields below apply; RoCE and the built-in device need it
	GID          GID
	SourceIndex  int // in the local GID table
	HopLimit     uint8
	TrafficClass uint8
	FlowLabel    uint32
	// StaticRate limits the rate towards a slower port, as enum ibv_rate does; 0 is the port's own.
	StaticRate uint8
	// PathBits choose among the local port's LIDs, if it has several.
	PathBits uint8
}

// An Event is an async event. Of its other fields, only the one that its type concerns is set.
type Event struct {
	Type EventType
	Port uint8
	QP   uint32 // its number
	Tag  uint32 // of a CQ or an SRQ
}

// EventType is the kind of an async event.
type EventType uint8

// The async events.
const (
	EventCQError EventType = iota
	EventQPFatal
	EventQPRequestError
	EventQPAccessError
	EventEstablished
	EventSQDrained
	EventPathMigrated
	EventPathMigrationError
	EventDeviceFatal
	EventPortActive
	EventPortError
	EventLIDChange
	EventPKeyChange
	EventSMChange
	EventSRQError
	EventSRQLimit
	EventLastWQEReached
	EventClientReregister
	EventGIDChange
)

func (t EventType) String() string {
	return enumName(t, []string{
		"completion queue overrun", "fatal queue pair error", "invalid request from the peer",
		"access violation by the peer", "communication established", "send queue drained",
		"path migrated", "path migration failed", "device failed or was removed", "port active",
		"port down", "LID changed", "P_Key table changed", "subnet manager changed",
		"shared receive queue error", "shared receive queue limit reached", "last request reached",
		"client reregistration", "GID table changed",
	})
}
