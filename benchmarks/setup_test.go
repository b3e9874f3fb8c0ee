//go:build linux

package benchmarks

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/qp"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// BenchmarkDial is a whole connection's life, with both ends in one process.
func BenchmarkDial(b *testing.B) {
	for _, on := range transports() {
		b.Run("on="+on, func(b *testing.B) {
			config := &channel.Config{Transport: channel.Transport(on)}
			from := verbenatest.Open(b, config)
			ln, err := verbenatest.Open(b, config).Listen("127.0.0.1:0")
			require.NoError(b, err)
			cycle := func() (hangUp func()) {
				client, err := from.Dial(b.Context(), ln.Addr().String())
				require.NoError(b, err)
				server, err := ln.Accept(b.Context())
				require.NoError(b, err)
				return func() { require.NoError(b, errors.Join(client.Close(), server.Close())) }
			}
			defer cycle()() // opens the devices, and keeps the link between them
			for b.Loop() {
				cycle()()
			}
		})
	}
}

// BenchmarkQueuePair gives what a pool of queue pairs could save each end of BenchmarkDial.
func BenchmarkQueuePair(b *testing.B) {
	dev, err := device.Open(nil)
	require.NoError(b, err)
	defer dev.Close()
	for _, size := range []int{0, 1} {
		b.Run(fmt.Sprintf("pooled=%v/on=%s", size > 0, dev.Info().Name), func(b *testing.B) {
			get, put := func() (*qp.QP, error) { return qp.New(dev, nil) }, (*qp.QP).Close
			if size > 0 {
				pool, err := qp.NewPool(dev, size, nil)
				require.NoError(b, err)
				defer pool.Close()
				get, put = pool.Get, pool.Put
			}
			for b.Loop() {
				q, err := get()
				require.NoError(b, err)
				require.NoError(b, put(q))
			}
		})
	}
}

// BenchmarkReactors has two goroutines echo on a connection each, and reports from the mutex profile
// how often one had to wait for a lock of the library.
func BenchmarkReactors(b *testing.B) {
	defer runtime.SetMutexProfileFraction(runtime.SetMutexProfileFraction(1))
	for _, size := range []int{64, 4 << 10, 128 << 10} {
		for _, reactors := range []int{1, 2} {
			b.Run(fmt.Sprintf("size=%d/reactors=%d", size, reactors), func(b *testing.B) {
				config := &channel.Config{Reactors: reactors}
				from, to := verbenatest.Open(b, config), verbenatest.Open(b, config)
				var pairs [2][2]*channel.Conn
				for i := range pairs {
					pairs[i][0], pairs[i][1] = verbenatest.Connect(b, from, to)
				}
				before := lockWaits()
				b.ResetTimer()
				var running sync.WaitGroup
				for _, pair := range pairs {
					running.Go(func() {
						if err := bounce(b, pair, size); err != nil {
							b.Error(err)
						}
					})
				}
				running.Wait()
				b.StopTimer()
				b.ReportMetric(float64(lockWaits()-before)/float64(b.N)*1e6, "lock-waits/Mop")
			})
		}
	}
}

func bounce(b *testing.B, pair [2]*channel.Conn, size int) error {
	m, err := pair[0].Alloc(b.Context(), size)
	for i := 0; i < b.N && err == nil; i++ {
		if err = pair[i%2].Send(b.Context(), m); err == nil {
			m, err = pair[1-i%2].Recv(b.Context())
		}
	}
	if err == nil {
		m.Release()
	}
	return err
}

// lockWaits counts the waits for a sync.Mutex so far, which leaves out the Go runtime's own locks.
func lockWaits() (waits int64) {
	n, _ := runtime.MutexProfile(nil)
	records := make([]runtime.BlockProfileRecord, n+64)
	n, _ = runtime.MutexProfile(records)
	inSync := func(pc uintptr) bool { return strings.Contains(runtime.FuncForPC(pc).Name(), "sync.(*Mutex)") }
	for _, record := range records[:n] {
		if slices.ContainsFunc(record.Stack(), inSync) {
			waits += record.Count
		}
	}
	return waits
}
