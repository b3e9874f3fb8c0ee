package bond

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

type script []func(*world)

func (s script) play(rails int, events []event) *world {
	w := newWorld(rails)
	for _, step := range s {
		step(w)
	}
	for _, e := range events {
		w.do(e)
	}
	return w
}

// state describes all that decides what a world does next, so that orders of events which meet are followed once.
func (w *world) state() string {
	var text []byte
	note := func(values ...any) { text = fmt.Appendln(text, values...) }
	noteJob := func(j *job) { note(j.op.Swap, j.state, j.err != nil, j.rail != nil && j.rail.id == firstRail) }
	note(w.received, len(w.atEnd))
	for end, s := range w.ends {
		b := s.bond
		text = append(text, w.views[end].Data[:w.words*wordSize]...)
		note(b.stopping.Load(), b.rails.carrier.id, b.rails.returned, b.ordered.held.len(), b.bulk.unassigned, len(b.exposed.byID))
		note(b.replay.confirmed, b.replay.kept.len(), b.replay.epoch, b.intake.delivered.Load(), b.intake.from.id, b.intake.next, b.intake.epoch)
		note(b.replay.reached, b.replay.watched.len(), b.replay.asked, b.replay.awaited)
		b.ordered.eachJob(noteJob)
		for i := range b.bulk.jobs.len() {
			noteJob(b.bulk.jobs.at(i))
		}
		for _, r := range b.rails.all {
			note(r.id, r.state, r.peerFreed, r.pinged, r.unsettled, r.courier.keys, r.receipts.asked, r.receipts.jobs.len())
		}
		for _, pair := range w.links {
			l := pair[end]
			note(l.cause != nil, l.destroyed, len(l.windows), l.left-l.finished, l.landed-l.finished)
			for _, r := range l.requests[l.finished:] {
				if note(r.Kind, r.Control, r.invalidates); r.op != nil {
					note(r.op.Swap)
				}
			}
		}
	}
	return string(text)
}

// explore plays every order of events, with a rail failing at every point and in every way.
func explore(t *testing.T, s script, failing int) (states, failovers int) {
	visited := map[string]bool{}
	for stack := [][]event{nil}; len(stack) > 0; {
		events := stack[len(stack)-1]
		stack = stack[:len(stack)-1]
		w := s.play(2, events)
		next, optional := w.possible(failing)
		if state := w.state(); visited[state] {
			next = nil
		} else if visited[state] = true; len(next) == optional {
			if w.checkRest(); optional == 0 {
				failovers++
			}
		}
		if w.close(); len(w.faults) > 0 {
			t.Fatalf("%q after %v", w.faults, events)
		}
		for _, e := range next {
			stack = append(stack, append(slices.Clip(events), e))
		}
	}
	return len(visited), failovers
}

func TestEveryInterleavingOfAFailoverKeepsThePromises(t *testing.T) {
	for name, test := range map[string]struct {
		script
		failing int
	}{
		"two messages":            {script: script{message, message}},
		"a message each way":      {script: script{message, reply}},
		"a write and its message": {script: script{writeThenMessage}},
		"an atomic operation":     {script: script{fetchAdd}},
		"a flush":                 {script: script{flush}},
		"a read":                  {script: script{read}},
		"a bulk write":            {script: script{bulkWrite}},
		"on the second rail":      {script{bulkRead, bulkWrite}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				states, failovers := explore(t, test.script, test.failing)
				require.Positive(t, failovers)
				t.Logf("%d states, and %d ends with a failover", states, failovers)
			})
		})
	}
}

func TestRandomRunsOutliveTheLossOfTwoRails(t *testing.T) {
	runs := 1000
	if os.Getenv("VERBENA_TEST_LONG") == "1" {
		runs = 200_000
	}
	steps := script{message, reply, flush, writeThenMessage, fetchAdd, read, bulkRead, bulkWrite}
	synctest.Test(t, func(t *testing.T) {
		for seed := range runs {
			random := rand.New(rand.NewPCG(uint64(seed), 0))
			w, failing := newWorld(3), random.Perm(3)[:2]
			for left := 12; ; {
				next, optional := w.possible(failing...)
				if random.IntN(8) > 0 {
					next = next[:len(next)-optional]
				}
				if left > 0 && (len(next) == 0 || random.IntN(3) == 0) {
					if left--; left > 0 {
						steps[random.IntN(len(steps))](w)
					} else {
						revoke(w)
					}
				} else if len(next) > 0 {
					w.do(next[random.IntN(len(next))])
				} else {
					break
				}
			}
			w.checkRest()
			w.close()
			require.Empty(t, w.faults, "seed %d", seed)
		}
	})
}

func TestAWriteDelayedOnAFailedRailCannotLandInAReusedPage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// The write is somewhere in the network when its sender gives the rail up.
		w := script{bulkWrite}.play(2, []event{{fail, 0, 0}, {destroy, 0, 0}})
		only := func(rail uint8) {
			for {
				next, _ := w.possible()
				i := slices.IndexFunc(next, func(e event) bool { return e.rail == rail && e.kind == carry })
				if i < 0 {
					return
				}
				w.do(next[i])
			}
		}
		only(1)
		require.Len(t, w.ends[0].completed, 1, "the write was reported while the target's old queue pair could still take it")

		w.do(event{destroy, 0, 1})
		only(1)
		require.EqualValues(t, reuse, w.value(1, 0), "the write was reported, and the target has reused the page")
		require.False(t, w.links[0][0].canLand())
		w.checkRest()
		w.close()
		require.Empty(t, w.faults)
	})
}
