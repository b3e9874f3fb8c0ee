// Package driver is the verbs interface that real devices and the soft device implement.
//
// It follows libibverbs closely, and its constants have the values of their C counterparts, so
// the man pages apply. The differences are that nothing blocks on a descriptor, that async events
// arrive already acknowledged, and that errors are Go errors which wrap a syscall.Errno.
//
// Different objects may be used from different goroutines at once, and so may the send side, the
// receive side and Modify of one queue pair. The caller serialises everything else on one object,
// and uses no object after its Close has succeeded. A Close that fails leaves the object usable.
package driver

// A Driver finds and opens devices.
type Driver interface {
	// List names the devices present. It is empty, with no error, if the driver works but has none.
	List() ([]string, error)
	// Open opens a new context on the named device.
	Open(name string) (Device, error)
}

// A Device is an open device context. Its methods, except Close, are safe from many goroutines.
type Device interface {
	Attr() DeviceAttr
	// Port queries a port afresh. Ports count from 1.
	Port(port uint8) (PortAttr, error)
	// GIDs queries the occupied entries of a port's GID table afresh.
	GIDs(port uint8) ([]GIDEntry, error)
	// PKeys queries a port's partition key table afresh. The keys are in host order, each at its
	// index. The top bit marks full membership, and a key whose other bits are 0 is an empty slot.
	PKeys(port uint8) ([]uint16, error)
	AllocPD() (PD, error)
	CreateCompChannel() (CompChannel, error)
	CreateCQ(CQConfig) (CQ, error)
	// AsyncFD is readable while NextEvent has something. The device owns it.
	AsyncFD() int
	// NextEvent takes and acknowledges one async event. It never blocks.
	NextEvent() (event Event, ok bool, err error)
	Close() error
}

// A CompChannel delivers the events of armed completion queues.
type CompChannel interface {
	// FD is non-blocking, and readable while Events has something to return or to do. The channel
	// owns it.
	FD() int
	// Events stores the tag of each CQ that has raised an event, and never blocks. A count below
	// len(tags) means that none is left. Every event returned must be acknowledged on its CQ.
	//
	// A device that runs on its callers' time also does a bounded amount of its work here, so
	// the descriptor can be readable with no event to return.
	Events(tags []uint32) (int, error)
	Close() error
}

// CQConfig describes a completion queue.
type CQConfig struct {
	Entries int
	Channel CompChannel // may be nil
	Vector  int
	Tag     uint32 // names the CQ in CompChannel.Events and in async events
}

// A CQ is a completion queue.
type CQ interface {
	// Entries is the size granted, which may exceed the request.
	Entries() int
	// Poll takes up to len(wc) completions. A count below len(wc) means that the queue was empty.
	//
	// Busy is set by a device that runs on its callers' time when this call moved data, or left
	// work that can go on at once: the caller must poll again before it sleeps. Such a device
	// makes progress while one of its CQs is polled, or armed with its channel watched.
	Poll(wc []WC) (n int, busy bool, err error)
	// Arm asks for one event, for the next completion added. Poll after arming.
	Arm(solicitedOnly bool) error
	// Ack acknowledges events taken from the channel.
	Ack(events int)
	// Close fails with EBUSY, where libibverbs would block, if events are unacknowledged.
	Close() error
}

// A Spinner is a CQ that can poll many times for the price of one call. Its device does not run on
// its callers' time.
type Spinner interface {
	// Spin is Poll, repeated until it finds completions or has polled tries times. It always polls
	// once. Nothing interrupts it, so keep tries small.
	Spin(wc []WC, tries int) (n int, err error)
}

// A PD is a protection domain. Its methods, except Close, are safe from many goroutines.
type PD interface {
	// Register pins memory, which must stay mapped until the region is closed. Work requests name
	// it by its virtual address.
	Register(memory []byte, access Access) (MR, error)
	// AllocWindow allocates a type 2 memory window.
	AllocWindow() (Window, error)
	CreateSRQ(SRQConfig) (SRQ, error)
	CreateQP(QPConfig) (QP, error)
	// CreateAH may block while the address is resolved.
	CreateAH(Address) (AH, error)
	// ReplyAddress gives the sender of a datagram, from its completion and its first GRHSize bytes.
	ReplyAddress(wc WC, grh []byte, port uint8) (Address, error)
	Close() error
}

// An MR is a registered memory region.
type MR interface {
	LKey() uint32
	RKey() uint32
	// Close fails while a window is bound to the region.
	Close() error
}

// A Window is a type 2 memory window, which OpBind binds and OpLocalInvalidate unbinds.
type Window interface {
	// RKey is the key of the latest bind posted, or the initial key. A new bind uses NextKey of it.
	RKey() uint32
	// Close unbinds the window too. No access through it succeeds after Close returns.
	Close() error
}

// MaxWindowSize is the longest range that mlx5 binds a window to.
const MaxWindowSize uint64 = 2 << 30

// NextKey is the key that follows key on the same window. It repeats after 256 steps.
func NextKey(key uint32) uint32 { return key&^0xff | (key+1)&0xff }

// An AH is an address handle, which must outlive the requests that name it.
type AH interface {
	Close() error
}

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	Depth  int
	MaxSGE int
	Tag    uint32 // names the SRQ in async events
}

// An SRQ is a shared receive queue. The order in which its requests are consumed is unspecified.
type SRQ interface {
	// Depth is the size granted.
	Depth() int
	// PostRecv is as on a QP.
	PostRecv(wrs []RecvWR) (int, error)
	// SetLimit asks for one EventSRQLimit when fewer than limit requests remain. It may run
	// beside PostRecv.
	SetLimit(limit int) error
	Close() error
}

// A QP is a queue pair.
type QP interface {
	Num() uint32
	// Caps are the sizes granted, which may exceed the request.
	Caps() QPCaps
	// Extended reports whether sends are posted through the ibv_wr_* interface.
	Extended() bool
	// Modify may block while an address is resolved.
	Modify(attr QPAttr, mask QPMask) error
	// Query reads back the attributes, the current state among them.
	Query() (QPAttr, error)
	// PostSend posts a list with one doorbell and returns how many requests the device took: all
	// of them unless there is an error. It keeps no reference to wrs or to the slices in them.
	// An error that matches ErrDoorbell is fatal to the queue pair.
	PostSend(wrs []SendWR) (int, error)
	// PostRecv is like PostSend, for receives.
	PostRecv(wrs []RecvWR) (int, error)
	AttachMulticast(group GID, lid uint16) error
	DetachMulticast(group GID, lid uint16) error
	Close() error
}

// A CallCounter is a Device whose data path crosses into C.
type CallCounter interface {
	// Calls counts the crossings so far that posted, polled, armed, or took or acknowledged
	// completion events.
	Calls() uint64
}
