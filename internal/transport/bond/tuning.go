package bond

import "time"

const (
	// maxRails bounds the rails that a peer can make us hold, those that are ending included.
	maxRails = 32
	// maxKeys and maxKept bound the keys and the frames that it can make us keep.
	maxKeys, maxKept = 1 << 14, 1 << 16
	// maxPrivateOffers bounds the regions that its Pulls can make us register.
	maxPrivateOffers = 1024
	// Without a memory window, each offer is a registration of some tens of microseconds. For less than
	// minPrivateOffer, pieces that the receiver copies are quicker.
	minPrivateOffer = 512 << 10

	// A receiver confirms frames unasked once this many, or this many bytes, have arrived.
	ackFrames, ackBytes = 64, 256 << 10
	// A sender waits once this many are unconfirmed. Both are well above any credit window's worth.
	keptFrames, keptBytes = 1 << 14, 64 << 20
	// maxHeld is how many frames and operations the sequencer takes before senders wait.
	maxHeld = 128

	// spareSlices is how many times the carrier's share of slices another rail takes. No message waits behind
	// those, and no caller polls for them, so they must last until the reactor has woken.
	spareSlices = 2
	// spreadFrom is how long a message must take on one rail to be spread. Another rail's completions have to wake
	// the reactor, which takes about that long. A message of one slice is never spread.
	spreadFrom = 50 * time.Microsecond
	// A rail that is slowRatio times slower than the fastest takes no bulk data, since each slice on it would
	// hold up the rest. It only stands by.
	slowRatio = 4.5

	// patiences is how many of the watchdog's periods make up Config.PeerTimeout.
	patiences = 32
	// standbyPeriods is how many of them pass between pings of the rails that have no traffic.
	standbyPeriods = patiences / 2
	// After a failure a pair of ports rests for one period, and twice as long after each further one. These
	// bound the doubling, for a pair that has worked and for one that never has.
	maxRestShift, maxFruitlessRestShift = 5, 8
)
