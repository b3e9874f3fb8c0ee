//go:build linux

package channel

import (
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/noise"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var everySize = []int{0, 1, 64, 108, 109, 255, 256, 257, 4095, 4096, 65535, 65536, 65537, 200_000, 256<<10 + 1, 5<<20 + 3}

func alignedTo4KiB(data []byte) bool { return mem.Addr(data)%4096 == 0 }

func TestMessagesOfEverySizeAreEchoed(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		require.Equal(t, config.Transport, client.Transport())
		ctx := testContext(t)
		echo := async(func() error { return echoAll(ctx, server) })
		for i, size := range everySize {
			b := alloc(t, client, i, size)
			require.Equal(t, size, cap(b.Bytes()))
			require.True(t, size < 4096 || alignedTo4KiB(b.Bytes()))
			require.NoError(t, client.Send(ctx, b))
			m, err := client.Recv(ctx)
			require.NoError(t, err)
			requirePattern(t, m.Bytes(), i, size)
			require.Equal(t, size, cap(m.Bytes()))
			require.True(t, size < 4096 || alignedTo4KiB(m.Bytes()))
			m.Release()
		}
		require.NoError(t, client.Close())
		require.NoError(t, <-echo)
		for from, to := range map[*Conn]*Conn{client: server, server: client} {
			copied := 0
			for _, size := range everySize {
				if !usesWindows(from.ep) && size > wire.MaxPayload && size < leastOfferWithoutWindows {
					copied += size
				}
			}
			require.EqualValues(t, copied, to.Stats().BytesCopied)
		}
	})
}

// leastOfferWithoutWindows is the size below which a NIC without memory windows sends a large message in pieces.
const leastOfferWithoutWindows = 512 << 10

func echoAll(ctx context.Context, c *Conn) error {
	for {
		m, err := c.Recv(ctx)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = c.Send(ctx, m)
		}
		if err != nil {
			return err
		}
	}
}

func TestDeviceUsesTheVeryBytesThatTheUserHolds(t *testing.T) {
	eachQueuePair(t, func(t *testing.T, config Config) {
		var clientSpy, serverSpy deviceSpy
		client, server := connect(t, open(t, clientSpy.in(config)), listen(t, open(t, serverSpy.in(config))))
		spies := map[*Conn]*deviceSpy{client: &clientSpy, server: &serverSpy}
		b, from, to := alloc(t, client, 1, 64<<10), client, server
		for range 100 {
			sent := mem.Addr(b.Bytes())
			require.NoError(t, from.Send(testContext(t), b))
			var err error
			b, err = to.Recv(testContext(t))
			require.NoError(t, err)
			require.True(t, spies[to].takePost(driver.OpRecv, mem.Addr(b.Bytes())))
			require.True(t, spies[from].takePost(driver.OpSend, sent))
			from, to = to, from
		}
		requirePattern(t, b.Bytes(), 1, 64<<10)
		b.Release()
		require.Zero(t, client.ep.Stats().BytesCopied+server.ep.Stats().BytesCopied)
	})
}

func TestHeaderAndSeveralBuffersMakeOneMessage(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		ctx := testContext(t)
		manySmall := slices.Repeat([]int{1000}, 20)
		for i, sizes := range [][]int{nil, {0}, {100, 100}, {4096, 0, 8192}, manySmall, {10, 100_000, 10, 0, 300_000, 5}} {
			header, total := noise.Bytes(100+i, MaxHeaderSize), 0
			for _, size := range sizes {
				total += size
			}
			whole := noise.Bytes(i, total)
			var parts []buffer.Buffer
			for _, size := range sizes {
				b := alloc(t, client, 0, size)
				whole = whole[copy(b.Bytes(), whole):]
				parts = append(parts, b)
			}
			sent := async(func() error { return client.SendMessage(ctx, header, parts...) })
			m, err := server.Recv(ctx)
			require.NoError(t, err)
			require.NoError(t, <-sent)
			require.Equal(t, header, m.Header())
			requirePattern(t, m.Bytes(), i, total)
			require.True(t, total < 4096 || alignedTo4KiB(m.Bytes()))
			m.Release()
		}
		err := client.SendMessage(ctx, make([]byte, MaxHeaderSize+1), alloc(t, client, 0, 1))
		require.ErrorIs(t, err, ErrTooLarge)
		require.ErrorContains(t, err, "256")
	})
}

func TestOnePayloadGoesToSeveralPeers(t *testing.T) {
	eachSingleLink(t, func(t *testing.T, config Config) {
		// The second connection is on another reactor, device and transport.
		ep, ctx := open(t, Config{Reactors: 2}), testContext(t)
		var clients, servers []*Conn
		for _, transport := range []Transport{config.Transport, TCP} {
			ln := listen(t, open(t, Config{}))
			client, err := Dialer{Endpoint: ep, Transport: transport}.Dial(ctx, ln.Addr().String())
			require.NoError(t, err)
			require.Equal(t, transport, client.Transport())
			server, err := ln.Accept(ctx)
			require.NoError(t, err)
			clients, servers = append(clients, client), append(servers, server)
		}
		b := alloc(t, clients[1], 1, 20_000)
		require.NoError(t, clients[0].Send(ctx, b.Retain()))
		require.NoError(t, clients[0].Send(ctx, b.Slice(7919, 9000)))
		b.Truncate(10_000)
		require.NoError(t, clients[1].Send(ctx, b))
		expect(t, servers[0], 1, 20_000)
		expect(t, servers[0], 2, 9000-7919)
		expect(t, servers[1], 1, 10_000)
		require.Zero(t, ep.Stats().BytesCopied)
	})
}

func TestOwnMemoryIsSentAndLetGo(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		ctx, memory := testContext(t), mapMemory(t, 2<<20)
		noise.Fill(memory, 0)
		require.NoError(t, syscall.Mprotect(memory, syscall.PROT_READ))
		region, err := client.ep.RegisterReadOnly(memory)
		require.NoError(t, err)
		for _, size := range []int{100, 10_000, 100_000, 1 << 20} {
			b, err := region.Buffer(7919, size)
			require.NoError(t, err)
			require.ErrorIs(t, region.Close(), syscall.EBUSY)
			sent := async(func() error { return client.Send(ctx, b) })
			expect(t, server, 1, size)
			require.NoError(t, <-sent)
			require.NoError(t, region.Wait(ctx, 0, len(memory)))
		}
		require.Zero(t, client.Stats().BytesCopied)
		b, err := region.Buffer(0, 100)
		require.NoError(t, err)
		_, err = client.Grant(ctx, b, AllowRead|AllowWrite)
		require.ErrorContains(t, err, "AllowRead alone")
		b.Release()
		require.NoError(t, region.Close())
		require.NoError(t, client.ep.Close())
		requirePattern(t, memory, 0, len(memory)) // still mapped
	})
}

func TestRegisteredHeapMemoryOutlivesItsOwnersSlice(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		const size = 300_000
		client, server := pair(t, config)
		region, err := client.ep.Register(noise.Bytes(3, size))
		require.NoError(t, err)
		runtime.GC()
		b, err := region.Buffer(0, size)
		require.NoError(t, err)
		sent := async(func() error { return client.Send(testContext(t), b) })
		expect(t, server, 3, size)
		require.NoError(t, <-sent)
		require.NoError(t, region.Wait(testContext(t), 0, size))
		require.NoError(t, region.Close())
	})
}

func TestBatchesKeepOrderWithFewDoorbells(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		ctx := testContext(t)
		size := func(i int) int { return []int{i % 200, 5000}[i%250/249] }
		batch := make([]buffer.Buffer, 500)
		for i := range batch {
			batch[i] = alloc(t, client, i, size(i))
		}
		n, err := client.SendBatch(ctx, batch)
		require.NoError(t, err)
		require.Equal(t, len(batch), n)
		require.NoError(t, client.Flush(ctx))
		require.Less(t, client.Stats().Doorbells, uint64(len(batch)/10))
		for got := 0; got < len(batch); {
			n, err := server.RecvBatch(ctx, batch[:77])
			require.NoError(t, err)
			for _, m := range batch[:n] {
				requirePattern(t, m.Bytes(), got, size(got))
				m.Release()
				got++
			}
		}
	})
}

func TestCorkedMessagesLeaveTogetherEvenOnAPanic(t *testing.T) {
	check := func(t *testing.T, client, server *Conn) {
		before := client.Stats().Doorbells
		require.Panics(t, func() {
			client.Cork(func() {
				for i := range 20 {
					send(t, client, i, 50)
				}
				panic("the caller's")
			})
		})
		require.Less(t, client.Stats().Doorbells-before, uint64(4))
		for i := range 20 {
			expect(t, server, i, 50)
		}
	}
	eachSingleLink(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		check(t, client, server)
	})
	runOn(t, "rails", Config{}, func(t *testing.T, config Config) {
		_, _, client, server := twoRails(t, config) // making the standby rail rings doorbells too
		check(t, client, server)
	})
}

func TestBatchStopsAtARefusedMessageAndTakesTheRest(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.MaxMessageSize = 1000
		client, server := pair(t, config)
		batch := []buffer.Buffer{alloc(t, client, 0, 10), alloc(t, client, 1, 1001)}
		for range 100 {
			batch = append(batch, alloc(t, client, 2, 500))
		}
		n, err := client.SendBatch(t.Context(), batch)
		require.Equal(t, 1, n)
		require.ErrorIs(t, err, ErrTooLarge)
		require.ErrorContains(t, err, "limit of 1000")
		require.NoError(t, client.SendBytes(t.Context(), noise.Bytes(3, 1000)))
		expect(t, server, 0, 10)
		expect(t, server, 3, 1000)
		require.Equal(t, uint64(1000), client.Stats().BytesCopied)
		require.NoError(t, client.Close())
		require.Zero(t, client.ep.Stats().BuffersInUse)
	})
}

func TestLastOfABurstIsSentThoughTheSenderWalksAway(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		for burst := 1; burst < 200; burst += 1 + burst/2 {
			for i := range burst {
				send(t, client, i, 32)
			}
			for i := range burst {
				expect(t, server, i, 32)
			}
		}
	})
}

type countingExecutor struct{ tasks atomic.Int32 }

func (e *countingExecutor) Submit(task func()) error {
	if e.tasks.Add(1)%2 == 0 {
		return errors.New("overloaded")
	}
	go task()
	return nil
}

func TestOnReadableServesWithoutAGoroutine(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		var executor countingExecutor
		var alone sync.Mutex
		got, end := make(chan buffer.Buffer, len(everySize)), make(chan error, 2)
		server.OnReadable(&executor, func() {
			if !alone.TryLock() {
				t.Error("callbacks overlap")
				return
			}
			defer alone.Unlock()
			if m, ok, err := server.TryRecv(); ok { // one at a time, so more calls must follow
				got <- m
			} else if err != nil {
				end <- err
			}
		})
		for i, size := range everySize {
			send(t, client, i, size)
		}
		require.NoError(t, client.CloseWrite())
		require.Equal(t, io.EOF, <-end)
		for i, size := range everySize {
			m := <-got
			requirePattern(t, m.Bytes(), i, size)
			m.Release()
		}
		require.NoError(t, server.Close())
		require.Empty(t, end)
		require.NotZero(t, executor.tasks.Load())
	})
}

func TestCloseWriteLeavesTheOtherDirectionOpen(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		send(t, client, 1, 100_000)
		require.NoError(t, client.CloseWrite())
		require.NoError(t, client.CloseWrite())
		require.ErrorIs(t, client.Send(t.Context(), alloc(t, client, 0, 1000)), syscall.EPIPE)
		expect(t, server, 1, 100_000)
		_, err := server.Recv(testContext(t))
		require.Equal(t, io.EOF, err)
		for i := range 10 { // more than a window, so credit still flows
			send(t, server, i, 60_000)
			expect(t, client, i, 60_000)
		}
		require.NoError(t, client.Err())
	})
}

func TestCloseWakesCallsAndRefusesMore(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.Window = 1024
		client, server := pair(t, config)
		ctx := testContext(t)
		send(t, client, 0, 2000)
		blocked := []<-chan error{
			sendAsync(ctx, t, client, 1, 2000),
			async(func() error { _, err := client.Recv(ctx); return err }),
		}
		closes := []<-chan error{async(client.Close), async(client.Close)}
		for _, result := range blocked {
			require.ErrorIs(t, <-result, net.ErrClosed)
		}
		for _, result := range closes {
			require.NoError(t, <-result)
		}
		_, err := client.Alloc(ctx, 1)
		for _, err := range []error{err, client.CloseWrite(), client.Flush(ctx), client.SendBytes(ctx, nil), client.Err()} {
			require.ErrorIs(t, err, net.ErrClosed)
		}
		expect(t, server, 0, 2000)
	})
}

func TestCancelledCallsLoseNothing(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.Window = 1024
		client, server := pair(t, config)
		ctx, cancel := context.WithCancel(t.Context())
		send(t, client, 0, 2000)
		sent := sendAsync(ctx, t, client, 1, 2000)
		received := async(func() error { _, err := client.Recv(ctx); return err })
		cancel()
		require.Equal(t, context.Canceled, <-sent)
		require.Equal(t, context.Canceled, <-received)
		_, err := server.Recv(ctx)
		require.Equal(t, context.Canceled, err)
		expect(t, server, 0, 2000)
		send(t, client, 2, 2000)
		expect(t, server, 2, 2000)
	})
}

func TestMessageOrdersMemoryForTheRaceDetector(t *testing.T) {
	for _, transport := range testTransports() {
		client, server := pair(t, Config{Transport: transport})
		ctx, shared := testContext(t), 0
		count := func(c *Conn) error {
			for range 100 {
				m, err := c.Recv(ctx)
				if err != nil {
					return err
				}
				shared++
				if err := c.Send(ctx, m); err != nil {
					return err
				}
			}
			return nil
		}
		send(t, client, 0, 1)
		other := async(func() error { return count(server) })
		require.NoError(t, errors.Join(count(client), <-other))
		require.Equal(t, 200, shared)
	}
}

func TestBadAllocNamesTheLimit(t *testing.T) {
	client, _ := pair(t, Config{})
	_, err := client.Alloc(t.Context(), -1)
	require.ErrorContains(t, err, "negative")
	_, err = client.Alloc(t.Context(), MaxMessageSize+1)
	require.ErrorIs(t, err, ErrTooLarge)
	require.ErrorContains(t, err, "1073741824")
}

func TestSentBufferIsStale(t *testing.T) {
	client, server := pair(t, Config{})
	b := alloc(t, client, 0, 1000)
	require.NoError(t, client.Send(t.Context(), b))
	require.Panics(t, func() { b.Bytes() })
	require.Panics(t, func() { _ = client.Send(t.Context(), b) })
	send(t, client, 1, 1000)
	expect(t, server, 0, 1000)
	expect(t, server, 1, 1000)
}

func TestHeldBuffersStallNothing(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.MaxPinned = rc.MinPinned
		client, server := pair(t, config)
		var held []buffer.Buffer
		for i := range 40 {
			held = append(held, alloc(t, client, i, 60_000))
			send(t, client, i, 60_000)
			m, err := server.Recv(testContext(t))
			require.NoError(t, err)
			held = append(held, m)
		}
		for i, b := range held {
			requirePattern(t, b.Bytes(), i/2, 60_000)
			b.Release()
		}
		require.Equal(t, onQueuePair(config), server.Stats().BytesCopied > 0)
		require.Equal(t, onQueuePair(config) || config.Transport == SHM, client.ep.Stats().PoolMisses > 0)
		if config.Transport == RDMA {
			require.LessOrEqual(t, client.ep.Stats().RegisteredBytes, int64(rc.MinPinned))
		}
	})
}

func TestSlowReaderBlocksOnlyItsOwnSender(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		config.Window = defaultWindow
		ep, ln := open(t, config), listen(t, open(t, config))
		stuck, _ := connect(t, ep, ln)
		client, server := connect(t, ep, ln)
		for stuck.Stats().BytesSent+stuck.Stats().MessagesSent*128 < defaultWindow {
			send(t, stuck, 0, 300)
		}
		blocked := sendAsync(t.Context(), t, stuck, 0, 300)
		for i := range 100 {
			send(t, client, i, 10_000)
			expect(t, server, i, 10_000)
		}
		require.Empty(t, blocked)
		require.NoError(t, stuck.Close())
		require.ErrorIs(t, <-blocked, net.ErrClosed)
	})
}

func TestWindowGrowsBehindAMessageOnItsWayButNotBehindAnUnreadOne(t *testing.T) {
	playedOnly(t)
	const eager, lazy = defaultWindow / 2, 4 * defaultWindow
	for name, arrived := range map[string]bool{"on its way": false, "unread": true} {
		t.Run(name, func(t *testing.T) {
			checkResources(t)
			// Without a memory window, the first message would come in pieces and not by a read.
			config, _ := simulatedCard("a", func(m *soft.Model) { m.Attr.Capabilities, m.Attr.Quirks = m.Attr.Capabilities|driver.CapWindows, 0 })
			peer, faults := simulatedCard("b", nil)
			receiver, sender := connectRogue(t, open(t, peer), listen(t, open(t, config)))
			want := defaultWindow
			if !arrived {
				want *= 2
				faults.HoldCompletions(soft.SendCompletions) // of the read that fetches it
			}
			send(t, sender, 1, eager)
			if arrived {
				awaitReadable(t, receiver.Conn)
			}
			sent := sendAsync(testContext(t), t, sender, 2, lazy)
			receiver.await(t, wire.KindAnnounce, 2)
			window := defaultWindow + windowGrowth(receiver.ep)
			faults.ReleaseCompletions()
			expect(t, receiver.Conn, 1, eager)
			expect(t, receiver.Conn, 2, lazy)
			require.NoError(t, <-sent)
			require.Equal(t, want, window)
		})
	}
}

func TestWindowGrowsForAReaderThatKeepsUp(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := pair(t, config)
		for i := range 3 {
			sent := sendAsync(testContext(t), t, client, i, 1<<20)
			expect(t, server, i, 1<<20)
			require.NoError(t, <-sent)
		}
		send(t, client, 4, 1<<20) // no longer waits for Recv
		expect(t, server, 4, 1<<20)
		require.NotZero(t, windowGrowth(server.ep))
		require.NoError(t, server.Close())
		require.Zero(t, windowGrowth(server.ep))
	})
}

func TestABurstThatOutrunsTheRefillOfReceiveSlotsIsNotCopied(t *testing.T) {
	checkResources(t)
	const burst, size = 100, 64 << 10
	config, _ := simulatedCard("a", nil)
	peer, faults := simulatedCard("b", nil)
	peer.Window = 2 * burst * size
	client, server := connect(t, open(t, config), listen(t, open(t, peer)))
	faults.DelayCalls(soft.CallRegister, 5*time.Millisecond)
	for i := range burst {
		send(t, client, i, size)
	}
	require.NoError(t, client.Flush(testContext(t)))
	for i := range burst {
		expect(t, server, i, size)
	}
	require.Zero(t, server.Stats().BytesCopied)
}
