package hardware

import (
	"math/bits"
	"time"
)

const (
	// Retries is how often a reliable connection sends a packet again. It is the most that
	// Soft-RoCE does not take for "for ever".
	Retries = 6
	// RNRForever retries without end while the receiver has no receive posted.
	RNRForever = 7
	// RNRTimer is the code with which such a sender tries again after 60 µs. That is about how long
	// a sleeping receiver takes to wake and post more, and 400 Gb/s moves 3 MB meanwhile.
	RNRTimer = 5

	ackTimeoutUnit = 4096 * time.Nanosecond
)

// AckTimeout encodes how long a reliable connection waits before it sends again. Code n stands for
// 4.096 µs times 2^n, and this is the first that is at least d. It is never 0, which is no limit.
func AckTimeout(d time.Duration) uint8 {
	return uint8(min(max(bits.Len64(uint64((d-1)/ackTimeoutUnit)), 1), 31))
}

// AckTimeoutWithin is the longest timeout with which a packet and all its Retries fail within
// total, but from 67 ms to 17 s. A longer one is slow to repair a loss. On a device that runs in
// software, or may, it is at least 268 ms, since a shorter one fails on a busy host.
func AckTimeoutWithin(total time.Duration, provider string) uint8 {
	least := 14
	if provider == "rxe" || provider == "" {
		least = 16
	}
	return uint8(min(max(bits.Len64(uint64(total/(Retries+1)/ackTimeoutUnit))-1, least), 22))
}
