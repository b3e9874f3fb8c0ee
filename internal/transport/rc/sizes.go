package rc

import (
	"math"
	"math/bits"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Memory.
const (
	// MinPinned is the least that a pinned pool can work with.
	MinPinned = 1 << 20
	// A NIC may pin this much by default, so that a message of 256 MiB is registered only once.
	defaultPinned = 1 << 30
	// The soft device pins nothing, but its pools are bounded too.
	defaultSoftPinned = 256 << 20
	// roomyPinned is the limit from which deep queues, which a NIC pins too, are affordable.
	roomyPinned = 64 << 20
	// One part in headroomShare of what may be pinned, up to maxHeadroom, is kept for what a new link or device
	// context cannot do without. Everything else can be copied instead.
	headroomShare, maxHeadroom = 8, 16 << 20

	// slotSize is the longest frame, rounded up to 4 KiB.
	slotSize = (wire.MaxFrame + 4095) &^ 4095
	// receiveRingSize holds one poll's worth of full packs.
	receiveRingSize = 256 << 10
	// The staging reserve has between this many slots, and the staging ring half as many bytes.
	minStagingSlots, maxStagingSlots = 2, 8

	// A message whose block is at most maxLentWaste times as long always keeps it.
	maxLentWaste = 4

	// A pin for one extent is at most maxExtentPin, and is not worth trying below minExtentPin.
	maxExtentPin, minExtentPin = 4 << 20, 32 << 10
	// slowTrim is how many rounds of tidying pass between trims of a fast NIC's pool, since memory
	// that is given back costs a registration when the next burst comes.
	slowTrim = 8
	// unusedTidyings is how many rounds of tidying find a NIC without a link before it is closed.
	unusedTidyings = 3
)

// Queues. The sizes of a NIC's are one short of a power of two, which mlx5 would double.
const (
	// linkDelay is the round trip, with both hosts' work, that a link's queues should cover.
	linkDelay = 10 * time.Microsecond
	// windowDelay is how long the largest credit window lasts on the wire.
	windowDelay = time.Millisecond
	// typicalFrame turns bytes in flight into requests.
	typicalFrame = 4 << 10

	minSendDepth, maxSendDepth = 32, 256
	// The soft device makes its queues on demand, so depth costs it nothing.
	softSendDepth = 128
	sendSGEs      = 8
	nicInline     = 128
	softInline    = 512
	// maxReadsInFlight is how many reads and atomics a queue pair has outstanding.
	maxReadsInFlight = 16
	// maxRequest is the longest read or write that is one request. Every device takes it.
	maxRequest = 1 << 20
	// maxChain bounds the requests of one doorbell, and so the memory for describing them.
	maxChain = 128

	smallCQ, largeCQ = 8191, 65535
	// softCQ is more than busy connections use. With few entries to go round, each would cost the
	// soft device an ack and a write of its own.
	softCQ = 1 << 20

	// A device context has at least usualSlots receive slots, if its budget allows, and one more for
	// each connection up to connSlots, since each can hold one with a frame that is half received.
	// A fast NIC's grow to maxSlots when they run low.
	minSlots, usualSlots, connSlots, maxSlots = 2, 64, 511, 4095
	// maxRepost is how many consumed slots wait to be posted again with one call. A poller that has
	// found nothing posts as few as idleRepost, so that no message has to wait for that call.
	maxRepost, idleRepost = 32, 4

	minWindowLimit, maxWindowLimit = 4 << 20, 32 << 20
	minWindowGrowth                = 64 << 20
)

// Receives of a link's own, on a device without a shared receive queue.
const (
	// idleReceives is how many a link always has. Half of them are worth an announcement.
	idleReceives = 4
	// With maxShortReceives, announcements are a thirtieth of the sends.
	maxShortReceives = 64
	// A link has at most ownDepth receives, or on a fast NIC fastOwnDepth, which take 170 µs to fill at 400 Gb/s.
	ownDepth, fastOwnDepth = 64, 127
	// maxUncreditedReceives is low, because a peer without frame credit cannot be asked to use them up.
	maxUncreditedReceives = 16
	// Half of a completion queue is for receives, which is enough for 1,023 idle links in a small one. With
	// room to pin a larger one it serves 4,095, and on a fast NIC 16,383.
	ownCQ, fastOwnCQ = 1<<15 - 1, 1<<17 - 1
	// One in signalShare of a link's send slots is for signals, up to maxSignalSlots.
	signalShare, maxSignalSlots = 8, 8
	// flushWait bounds the wait for a stopped queue pair's receives, which a failed device never completes.
	flushWait = time.Second
)

// What a peer can make us hold.
const (
	// maxQueued bounds the answers that we owe a peer which takes none.
	maxQueued = 1 << 16
	// maxOffers bounds the memory windows that a peer's Pulls can make us bind.
	maxOffers = 1024
)

// Coalescing. A burst is a run of doorbells for messages, with nothing received in between and no
// moment at which the device had caught up. Only in a burst does a message wait for the next ones.
const (
	// packBurst is the burst from which a pack stays open for more messages.
	packBurst = 3
	// chainBurst is the burst from which longer messages share a doorbell, until they are
	// chainFrames or have chainBytes.
	chainBurst  = 32
	chainFrames = 32
	chainBytes  = 256 << 10
)

// lendLimit is how many receive slots may be with readers for a message of this size to keep its own.
// Beyond that it is copied, so that short messages which are held waste a bounded amount of memory.
func lendLimit(size, slotCapacity int) int {
	if size >= slotSize/maxLentWaste {
		return math.MaxInt
	}
	return min(8+size/32, slotCapacity)
}

// sizes are those of one device context.
type sizes struct {
	pinned       int
	fast         bool // a NIC that deep queues are both useful and affordable for
	cqEntries    int
	sendDepth    int
	inline       int
	baseSlots    int
	slotCapacity int
	stagingSlots int
	// receiveEntries is the part of cqEntries that is for receives.
	receiveEntries int
	ownDepth       int // 0 with a shared receive queue
	limits         transport.Limits
}

// sizesFor fits a device context to its device, its link's speed, and its share of pinned memory.
func sizesFor(kind wire.Transport, attr driver.DeviceAttr, gbps float64, pinned, shards int) sizes {
	s := sizes{
		pinned: pinned, cqEntries: softCQ, sendDepth: softSendDepth, inline: softInline,
		baseSlots: usualSlots, slotCapacity: connSlots,
		limits: transport.Limits{Window: minWindowLimit, Frames: math.MaxInt, Growth: minWindowGrowth},
	}
	switch kind {
	case wire.SHM: // more bytes in flight would only fall out of the cache
		s.limits.Frames = 0
	case wire.RDMA:
		s.cqEntries, s.sendDepth, s.inline = smallCQ, minSendDepth, nicInline
		s.followLink(gbps)
	default:
	}
	s.sendDepth = min(s.sendDepth, attr.MaxQPDepth)
	frames := pinned / slotSize / shards
	s.stagingSlots = min(max(frames/16, minStagingSlots), maxStagingSlots)
	if attr.MaxSRQDepth == 0 {
		s.fitOwnReceives(attr, frames)
		return s
	}
	s.cqEntries = min(s.cqEntries, attr.MaxCQEntries)
	s.slotCapacity = min(s.slotCapacity, attr.MaxSRQDepth, s.cqEntries/2, max(frames/2, minSlots))
	s.baseSlots, s.receiveEntries = max(min(s.baseSlots, s.slotCapacity/2), minSlots), s.slotCapacity
	if kind == wire.RDMA {
		s.limits.Frames = s.baseSlots // so that one sender cannot empty the shared receive queue
	}
	return s
}

func (s *sizes) fitOwnReceives(attr driver.DeviceAttr, frames int) {
	if s.ownDepth = ownDepth; s.fast {
		s.ownDepth, s.cqEntries = fastOwnDepth, fastOwnCQ
	} else if s.pinned >= roomyPinned {
		s.cqEntries = max(s.cqEntries, ownCQ)
	}
	s.cqEntries, s.ownDepth = min(s.cqEntries, attr.MaxCQEntries), min(s.ownDepth, attr.MaxQPDepth)
	s.slotCapacity, s.receiveEntries = max(frames/2, minSlots), s.cqEntries/2
	s.limits.Frames = min(s.limits.Frames, 2*s.ownDepth)
}

func (s *sizes) followLink(gbps float64) {
	bytesIn := func(d time.Duration) int { return int(gbps / 8 * float64(d)) }
	frames := bytesIn(linkDelay) / typicalFrame
	s.fast = frames >= minSendDepth/8 && s.pinned >= roomyPinned
	if !s.fast {
		return
	}
	s.sendDepth = min(max(1<<bits.Len(uint(frames)), minSendDepth), maxSendDepth)
	s.baseSlots = max(2*s.sendDepth, usualSlots)
	s.cqEntries, s.slotCapacity = largeCQ, maxSlots
	s.limits.Window = min(max(bytesIn(windowDelay), minWindowLimit), maxWindowLimit)
	s.limits.Growth = max(s.pinned/4, minWindowGrowth)
}

// WindowOver is the largest credit window that is of use on several ports, given that for one. The least limit
// already lasts several slow ports long enough.
func WindowOver(window, ports int) int {
	if window <= minWindowLimit {
		return window
	}
	return min(window*max(ports, 1), maxWindowLimit)
}
