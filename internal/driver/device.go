package driver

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

// A GIDEntry is an occupied slot of a port's GID table.
type GIDEntry struct {
	Index   int
	GID     GID
	Type    GIDType
	IfIndex int // of the network interface; 0 if there is none
}
