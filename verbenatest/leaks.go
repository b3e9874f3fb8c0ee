package verbenatest

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/track"
)

// maxLeaksShown keeps a leak in a loop from flooding the log.
const maxLeaksShown = 10

// CheckLeaks fails the test if a goroutine, buffer, future or verbs object that was made after the
// call is still there when the test ends, and says where each was made.
//
// Call it first, so that it looks after the other clean-ups have run. It watches the whole process,
// so no other test may run in parallel. It records a stack for each buffer, which is too slow for a
// benchmark.
func CheckLeaks(t testing.TB) {
	t.Helper()
	earlier := goleak.IgnoreCurrent()
	stop := track.Watch()
	t.Cleanup(func() {
		t.Helper()
		// Goroutines come first: they get time to end, and to release what they hold.
		if err := goleak.Find(earlier); err != nil {
			t.Errorf("verbenatest: %v", err)
		}
		left := stop()
		for _, item := range left[:min(len(left), maxLeaksShown)] {
			t.Errorf("verbenatest: leaked %v", item)
		}
		if more := len(left) - maxLeaksShown; more > 0 {
			t.Errorf("verbenatest: leaked %d more", more)
		}
	})
}
