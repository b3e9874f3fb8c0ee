package verbenatest

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/track"
)

// maxLeaksShown keeps a leak in a loop from flooding the log. It is for each kind of resource.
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
		seen, more := map[string]int{}, 0
		for _, item := range stop() {
			if seen[item.Kind()]++; seen[item.Kind()] > maxLeaksShown {
				more++
			} else {
				t.Errorf("verbenatest: leaked %v", item)
			}
		}
		if more > 0 {
			t.Errorf("verbenatest: leaked %d more", more)
		}
	})
}
