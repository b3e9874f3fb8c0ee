//go:build linux

package shm

import (
	"encoding/binary"
	"os"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestConformance(t *testing.T) {
	transporttest.Run(t, transporttest.Target{Remote: true, NoPins: true, Connect: func(t *testing.T) (a, b *transporttest.End) {
		client, server := connect(plainNode(t), plainNode(t))
		return client.End, server.End
	}})
}

func newRing() (*ringWriter, *ringReader) {
	r := ring{control: new(ringControl), data: new([ringSize]byte)}
	const start = 1<<32 - 3*ringSize/2 // positions wrap
	r.control.tail.Store(start)
	return &ringWriter{ring: r, head: start, tail: start}, &ringReader{ring: r, position: start, published: start}
}

// FuzzRing writes and reads records in any order. Each payload is full of the stamps that the next lap will
// look for.
func FuzzRing(f *testing.F) {
	f.Add(slices.Repeat([]byte{255, 255, 200, 3, 0, 0, 0, 0}, 40))
	f.Add(slices.Concat(slices.Repeat([]byte{251}, 40), make([]byte, 40), slices.Repeat([]byte{1, 0}, 40)))
	f.Fuzz(func(t *testing.T, script []byte) {
		w, r := newRing()
		var written [][]byte
		for _, step := range script {
			if step > 0 {
				record := w.reserve(int(step)*(maxRecord/255), closeRoom)
				if record == nil {
					require.NotEmpty(t, written, "an empty ring has no room")
					continue
				}
				for at := recordAlign - stampSize; at+stampSize <= len(record); at += recordAlign {
					binary.NativeEndian.PutUint64(record[at:], stampOf(w.head+uint32(stampSize+at)+ringSize, bytesRecord, 0))
				}
				written = append(written, slices.Clone(record))
				w.publish(bytesRecord, len(record))
				continue
			}
			kind, record, err := r.next()
			if kind == fillerRecord {
				kind, record, err = r.next()
			}
			require.NoError(t, err)
			require.Equal(t, len(written) > 0, kind == bytesRecord)
			if kind == bytesRecord {
				require.True(t, slices.Equal(written[0], record))
				written = written[1:]
			}
			r.release(false)
		}
	})
}

// recordOf starts a record for the first connection of a segment.
func recordOf(rest ...[]byte) []byte { return append([]byte{1, 0, 0, 0}, slices.Concat(rest...)...) }

func headOf(kind wire.Kind, size byte) []byte { return []byte{0: size, 11: byte(kind)} }

func loanOf(offset, n uint32) []byte {
	return binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(nil, offset), n)
}

func TestABrokenRuleEndsItsConnectionOrSegmentAndNoOther(t *testing.T) {
	data := headOf(wire.KindData, 0)
	server := plainNode(t)
	bystander, bystanderPeer := connect(plainNode(t), server)
	for want, c := range map[string]struct {
		kind         recordType
		record       []byte
		wholeSegment bool
	}{
		"record of type 9":             {9, nil, true},
		"names no connection":          {bytesRecord, []byte{1}, true},
		"does not share":               {loanRecord, recordOf(), true},
		"5000 bytes at offset 64":      {loanRecord, recordOf(loanOf(64, 5000), data), true},
		"lent 1 bytes":                 {loanRecord, recordOf(loanOf(0, 1), data), true},
		"at offset 268431360":          {loanRecord, recordOf(loanOf(arenaSpan-4096, 4097), data), true},
		"lent 4294967295 bytes":        {loanRecord, recordOf(loanOf(4096, 1<<32-1), data), true},
		"ends within a head":           {bytesRecord, recordOf(data[:5]), false},
		"frame of kind 0":              {bytesRecord, recordOf(headOf(0, 0)), false},
		"something other than a messa": {loanRecord, recordOf(loanOf(0, 4096), headOf(wire.KindPack, 0)), false},
	} {
		t.Run(want, func(t *testing.T) {
			client := plainNode(t)
			server := &node{Shard: server.Shard, t: t}
			a, b := connect(client, server)
			sibling, siblingPeer := connect(client, server)
			a.SendTiny(pattern(1, 10))
			a.writeRaw(c.kind, c.record)
			err := b.AwaitFreed()
			require.ErrorIs(t, err, wire.ErrProtocol)
			require.ErrorContains(t, err, want)
			b.Expect(1, 10)
			if c.wholeSegment {
				require.ErrorIs(t, siblingPeer.AwaitFreed(), wire.ErrProtocol)
			} else {
				requireWorking(sibling, siblingPeer)
			}
		})
	}
	requireWorking(bystander, bystanderPeer)
}

// FuzzSegment has a peer write anything anywhere in a segment, while memory is lent both ways and exposed.
// Whatever it does, the links end and everything is given back, and another peer is not disturbed.
func FuzzSegment(f *testing.F) {
	f.Add(append([]byte{byte(loanRecord), 24}, recordOf(loanOf(0, 4096), headOf(wire.KindData, 0))...))
	f.Add(append([]byte{byte(bytesRecord), 18}, recordOf(headOf(wire.KindPack, 2), []byte{1, 2})...))
	f.Add([]byte{4, 4, 255, 255, 255, 127, 5, 2, 1, 1, 6, 8, 0, 0, 0, 1, 129, 0, 0, 0, 7, 1, 255})
	f.Fuzz(func(t *testing.T, script []byte) {
		server := plainNode(t)
		bystander, bystanderPeer := connect(plainNode(t), server)
		a, b := connect(plainNode(t), server)
		// These keep the segment mapped for the script, after the links have ended.
		for _, p := range []*peer{a.link.peer, b.link.peer} {
			p.shard.peers.mu.Lock()
			p.entry.links++
			p.shard.peers.mu.Unlock()
			defer p.shard.peers.release(p, true)
		}
		b.KeepBlocks()
		b.lend(b.Alloc(pattern(0, 5000)))
		exposed := b.Foreign(pattern(1, 64))
		defer exposed.Block.Unref()
		b.Expose(exposed, transport.Use{Rights: driver.AccessRemoteRead})

		p, returns := a.link.peer, b.link.peer.out.arena.returns
		for len(script) >= 2 {
			target, n := script[0]%8, min(int(script[1]), len(script)-2)
			var word [8]byte
			copy(word[:], script[2:][:n])
			value := binary.LittleEndian.Uint64(word[:])
			switch target {
			case 4:
				p.in.ring.control.tail.Store(uint32(value))
			case 5:
				p.out.ring.control.wantsRoom.Store(uint32(value))
			case 6:
				a.Locked(func() { p.out.ring.stampAt(p.out.ring.head).Store(value) })
			case 7:
				returns.summary[0].Store(value)
				returns.loans[0].Store(value)
			default:
				a.writeRaw(recordType(target), script[2:][:n])
			}
			script = script[2+n:]
			server.Queue.Drain()
			b.Push(transport.Now, func() { b.Link.Next(wire.KindCredit, 0) })
			server.Tidy()
		}
		requireWorking(bystander, bystanderPeer)
		require.Equal(t, pattern(1, 64), exposed.Data)
	})
}

func TestLinksTakeTurnsAtAFullRing(t *testing.T) {
	const size = 16 * ringSize
	from, to := plainNode(t), plainNode(t)
	bulk, bulkPeer := connect(from, to)
	small, smallPeer := connect(from, to)
	target := bulkPeer.Foreign(make([]byte, size))
	defer target.Block.Unref()
	exposure := bulkPeer.Expose(target, transport.Use{Rights: driver.AccessRemoteWrite})
	out := &bulk.link.peer.out
	bulk.Frozen(func() {
		bulk.Post(transporttest.At(driver.OpWrite, bulk.Foreign(pattern(1, size)), target, exposure))
		small.Locked(func() {
			f := small.Link.Next(wire.KindData, 10)
			f.Body = append(f.Body, pattern(2, 10)...)
			require.True(t, small.Link.Push(transport.Now), "it waits its turn")
		})
		for small.Stats().Unsent > 0 {
			out.serve()
		}
		require.Equal(t, 1, bulk.Stats().Unsent, "the long write is still under way")
	})
	smallPeer.Expect(2, 10)
	require.NoError(t, bulk.NextOutcome().Err)
	bulkPeer.Invalidate(exposure)
	require.True(t, slices.Equal(pattern(1, size), target.Data))
}

func TestACloseEntersARingThatOthersHaveFilled(t *testing.T) {
	from, to := plainNode(t), plainNode(t)
	bulk, bulkPeer := connect(from, to)
	closing, closingPeer := connect(from, to)
	bulkPeer.Frozen(func() {
		for bulk.Stats().Unsent == 0 {
			bulk.Push(transport.Now, func() { bulk.Link.Next(wire.KindDone, 0) })
		}
		closing.Push(transport.Now, func() { closing.Link.Next(wire.KindCredit, 0) })
		require.Equal(t, 1, closing.Stats().Unsent)
		var fin transport.Ticket
		closing.Push(transport.Now, func() {
			f := closing.Link.Next(wire.KindFin, 0)
			f.Confirm, fin = true, f.Ticket
		})
		closing.Locked(func() { require.True(t, closing.Link.Reached(fin)) })
	})
	require.Equal(t, [2]wire.Kind{wire.KindCredit, wire.KindFin}, [2]wire.Kind{closingPeer.NextFrame().Kind, closingPeer.NextFrame().Kind})
}

func existingBytes(t *testing.T, mapping []byte) (n int) {
	pages := make([]byte, len(mapping)/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapping[0])), uintptr(len(mapping)), uintptr(unsafe.Pointer(&pages[0])))
	require.Zero(t, errno)
	for _, page := range pages {
		n += int(page&1) * os.Getpagesize()
	}
	return n
}

func TestAnIdleRingGivesItsPagesBack(t *testing.T) {
	from, to := plainNode(t), plainNode(t)
	a, b := connect(from, to)
	for range 2 {
		for n := range 20 {
			a.Send(a.Foreign(pattern(n, 60_000)))
			b.Expect(n, 60_000)
		}
		ring := a.link.peer.out.ring.data[:]
		require.Greater(t, existingBytes(t, ring), ringSize/2)
		for range 2 {
			to.Tidy()
			from.Tidy()
		}
		require.LessOrEqual(t, existingBytes(t, ring), os.Getpagesize(), "but for the page that the reader watches")
	}
}

func TestPollsSkipIdlePeersAndStillHearThem(t *testing.T) {
	server := plainNode(t)
	var clients, servers []end
	for range 3 * alwaysHot {
		a, b := connect(plainNode(t), server)
		clients, servers = append(clients, a), append(servers, b)
	}
	for range 2 {
		for i := range clients {
			requireWorking(clients[i], servers[i])
		}
		for range coldAfter + 1 {
			server.Queue.Drain()
		}
		server.Queue.Lock()
		hot := len(server.source.hot)
		server.Queue.Unlock()
		require.Equal(t, alwaysHot, hot)
	}
}
