package soft

import "github.com/verbena-rdma/verbena/internal/driver"

// Bounds that no Model can raise.
const (
	maxMessage = 1 << 31
	maxMTU     = 4096
	maxInline  = 512
	maxSGE     = 32
)

// A Model describes the device that a context plays. It enforces every limit that it reports.
type Model struct {
	// Attr holds the limits and capabilities. Without CapWindowBounds an access through a window is
	// checked against the region under it, as on Soft-RoCE. The quirks that a caller of the driver can
	// see are played too.
	Attr       driver.DeviceAttr
	LinkLayer  driver.LinkLayer
	Gbps       float64  // that the port reports
	MTU        int      // at most 4096
	MaxMessage int64    // at most 2 GiB
	MaxInline  int      // at most 512
	PKeys      []uint16 // the partition key table, which keeps no queue pairs apart

	// PurgeCompletions removes a queue pair's completions when it is reset or destroyed, as mlx5 does.
	PurgeCompletions bool
	// ReuseQPNumbers gives each new queue pair the lowest free number.
	ReuseQPNumbers bool
	// NoLastWQEReached leaves out that event, as older Soft-RoCE does.
	NoLastWQEReached bool
	// CorruptsInline delivers inline payloads with every byte wrong, and reports success.
	CorruptsInline bool
	// FailsBinds completes every bind with StatusWindowBind, although windows can be allocated.
	FailsBinds bool
	// PathMTU, unless 0, is the largest packet that passes between this context and any other. A
	// connection's request that needs a larger one, in either direction, is lost as on a cut link.
	PathMTU int
	// CounterStart is where queue indices and ring positions start, so that a test can wrap them.
	// Message sequence numbers start at the queue pair's PSN.
	CounterStart uint64
}

func defaultModel() Model {
	return Model{
		Attr: driver.DeviceAttr{
			Name:             Name,
			Firmware:         "built-in",
			Ports:            1,
			CompVectors:      64,
			MaxQP:            1 << 20,
			MaxQPDepth:       1 << 16,
			MaxSGE:           maxSGE,
			MaxCQEntries:     1 << 22,
			MaxSRQDepth:      1 << 20,
			MaxSRQSGE:        maxSGE,
			MaxMRSize:        1 << 47,
			MaxReadsIn:       128,
			MaxReadsOut:      128,
			MaxMulticastSets: 8192,
			Capabilities: driver.CapAtomics | driver.CapWindows | driver.CapWindowBounds |
				driver.CapExtendedQP | driver.CapAtomicWrite | driver.CapFlushVisibility |
				driver.CapFlushPersistence | driver.CapMulticast | driver.CapPipelinedBinds,
		},
		LinkLayer:  driver.LinkSoft,
		MTU:        maxMTU,
		MaxMessage: maxMessage,
		MaxInline:  maxInline,
		PKeys:      []uint16{0xffff},
	}
}

func (m *Model) has(c driver.Capability) bool { return m.Attr.Capabilities.Has(c) }
