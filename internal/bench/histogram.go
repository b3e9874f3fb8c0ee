package bench

import (
	"math"
	"math/bits"
	"time"
)

// A bucket spans 1/64 of a power of two, so its middle is within 0.8% of every sample in it.
const (
	stepBits = 6
	steps    = 1 << stepBits
	longest  = 1<<40 - 1 // about 18 minutes
)

// A Histogram counts durations in constant space. The zero value is empty.
type Histogram struct {
	counts [(41 - stepBits) * steps]int64
	total  int64
	max    time.Duration
}

// Add counts one sample.
func (h *Histogram) Add(d time.Duration) {
	n := uint64(min(max(d, 0), longest))
	shift := max(bits.Len64(n)-stepBits-1, 0)
	h.counts[shift*steps+int(n>>shift)]++
	h.total++
	h.max = max(h.max, d)
}

func (h *Histogram) merge(other *Histogram) {
	for i, n := range &other.counts {
		h.counts[i] += n
	}
	h.total += other.total
	h.max = max(h.max, other.max)
}

// Max is the longest sample.
func (h *Histogram) Max() time.Duration { return h.max }

// Percentile is the duration that p percent of the samples do not exceed.
func (h *Histogram) Percentile(p float64) time.Duration {
	left := max(int64(math.Ceil(float64(h.total)*p/100)), 1)
	for i, n := range &h.counts {
		if left -= n; left <= 0 {
			shift := max(i/steps-1, 0)
			return min(time.Duration(i-shift*steps)<<shift+time.Duration(1)<<shift/2, h.max)
		}
	}
	return 0
}
