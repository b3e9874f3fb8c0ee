//go:build linux

package completion

import (
	"io"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/reactor"
)

type idleSink struct{}

func (idleSink) Complete([]driver.WC) {}

func (idleSink) Fail(error) {}

// idleQueue never has a completion, so only the test resolves its futures.
func idleQueue(t *testing.T) *Queue {
	closeLater := func(object io.Closer, err error) {
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, object.Close()) })
	}
	r, err := reactor.New()
	closeLater(r, err)
	device, err := soft.Open(soft.Options{NoListen: true})
	closeLater(device, err)
	channel, err := NewChannel(device, r)
	closeLater(channel, err)
	q, err := channel.NewQueue(Config{Entries: 1}, idleSink{})
	closeLater(q, err)
	return q
}

func TestAResultArrivesWhicheverSideComesFirst(t *testing.T) {
	var set Set[int]
	wait := func(f Future) uint64 {
		result, err := f.Wait(t.Context())
		assert.NoError(t, err)
		return result.Value
	}
	for name, consume := range map[string]func(Future) uint64{
		"Wait": wait,
		"Done": func(f Future) uint64 {
			<-f.Done()
			assert.True(t, f.Ready())
			return wait(f)
		},
		"Then": func(f Future) uint64 {
			value := make(chan uint64)
			f.Then(nil, func(result Result) { value <- result.Value })
			return <-value
		},
		"Add": func(f Future) uint64 {
			set.Add(f, 1)
			var result Result
			label, err := set.Next(t.Context(), &result)
			assert.Equal(t, []any{1, nil}, []any{label, err})
			return result.Value
		},
	} {
		q := idleQueue(t)
		var makers sync.WaitGroup
		for value := range uint64(2000) {
			f := q.NewFuture()
			makers.Go(func() { f.ResolveWith(Result{Value: value}) })
			if value%3 == 0 {
				makers.Wait()
			}
			require.Equal(t, value, consume(f), name)
		}
		makers.Wait()
	}
}

func TestOnlyOneOfTwoWaitsGetsTheResult(t *testing.T) {
	q := idleQueue(t)
	for range 2000 {
		f := q.NewFuture()
		var results, panics atomic.Int32
		var users sync.WaitGroup
		for range 2 {
			users.Go(func() {
				defer func() {
					if recover() == "verbena: Wait of a Future that was already consumed" {
						panics.Add(1)
					}
				}()
				if result, _ := f.Wait(t.Context()); result.Value == 7 {
					results.Add(1)
				}
			})
		}
		f.ResolveWith(Result{Value: 7})
		users.Wait()
		require.Equal(t, []int32{1, 1}, []int32{results.Load(), panics.Load()})
	}
}

func TestAWaitPanicsWhenItsFutureIsConsumedUnderIt(t *testing.T) {
	f := idleQueue(t).NewFuture()
	var waiter sync.WaitGroup
	waiter.Go(func() {
		assert.PanicsWithValue(t, "verbena: Wait of a Future that was already consumed", func() {
			_, _ = f.Wait(t.Context())
		})
	})
	for f.promise.load()&watched == 0 {
		runtime.Gosched()
	}
	f.Discard()
	waiter.Wait()
	f.ResolveWith(Result{})
}
