package proto

import (
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// A message that one frame cannot hold travels by rendezvous. It is announced in its place among the
// others, and then moves an extent at a time:
//
//	sender                       receiver
//	Announce  ---------------->
//	          <----------------  Pull       left out for an eager message's first extent
//	Offer     ---------------->             or Pieces, if either end cannot pin the memory
//	          <===== reads ====
//	          <----------------  Done       or the next Pull
//	Commit    ---------------->             only for a lazy message
//
// An eager message fits the credit window: it is charged in full, and its Send returns at once. A
// lazy one waits for the reader, and then for the Commit, so that its sender alone decides between
// delivering it and withdrawing it. If a lazy message lies in shared memory, a Loan answers the Pull,
// and does the work of all that follows above. An unordered message is a lazy one that is read in slices,
// and takes its place in the inbox only when it is whole.
const (
	// MinExtent is the least that is worth an offer, and that counts as progress.
	MinExtent = 32 << 10
	// maxPieces is how many pieces answer one Pull.
	maxPieces = 16
	// readSize is the length of one read of an offer, and maxReads of them are in flight for a
	// message. At 400 Gb/s that covers a receiver who sleeps for 250 µs between completions.
	readSize = 4 << 20
	maxReads = 4
	// maxPinnedReads is the same for reads that each pin their own memory: one moves while the next
	// is pinned.
	maxPinnedReads = 2
	// maxOffers is how many offers of one message are open, if both ends have wire.FeaturePullAhead.
	maxOffers = 2
)

// These are what the two ends of a rendezvous pin memory for.
var (
	offerUse = transport.Use{Rights: AllowRead.access(), Partial: true}
	fetchUse = transport.Use{Partial: true}
)

// A Pinner calls Remote.Pin away from the poller. It holds a reference to the view meanwhile.
type Pinner interface {
	// PinLater calls done under both locks, and closes the pin unless done has used it.
	PinLater(view mem.View, use transport.Use, done func(transport.Pin, error) (used bool))
}

// A Peer is what both directions of rendezvous know about their connection.
type Peer struct {
	Link    transport.Link
	Remote  transport.Remote
	Closing *Closing
	Pinner  Pinner
	// PullAhead says that both ends have wire.FeaturePullAhead.
	PullAhead bool
}

func (p *Peer) canRead() bool { return p.Remote != nil && p.Remote.Abilities().Reads }

// readLimits gives the length of one read of an offer, and how many may be in flight for a message.
func (p *Peer) readLimits(sliced bool) (size, reads int) {
	if sliced {
		slicing := p.Remote.Slicing()
		return slicing.Bytes, slicing.InFlight
	}
	return readSize, maxReads
}
