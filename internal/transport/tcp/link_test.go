//go:build linux

package tcp

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/reactor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var pattern = transporttest.Pattern

// newEnd puts a link of a new shard on conn. When the test is over, that shard must hold no block.
func newEnd(t *testing.T, conn net.Conn) *transporttest.End {
	r, err := reactor.New()
	require.NoError(t, err)
	s, err := Open(packet.Config{Reactor: r, Report: func(err error) { assert.NoError(t, err) }})
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, errors.Join(s.Close(), r.Close()))
		var usage transport.Usage
		s.AddStats(new(transport.Counters), &usage)
		require.Zero(t, usage)
	})
	link := s.NewLink(false)
	end := transporttest.NewEnd(t, link.Parts())
	require.NoError(t, errors.Join(link.Start(end.Handler()), link.TakeSocket(conn)))
	return end
}

// A dribbler is a connection that reads a few bytes at a time, so that heads and payloads arrive in parts.
type dribbler struct {
	net.Conn
	reads int
}

func (d *dribbler) Read(p []byte) (int, error) {
	d.reads++
	return d.Conn.Read(p[:min(len(p), []int{1, 7, 300, 11, 20_000}[d.reads%5])])
}

func TestConformance(t *testing.T) {
	for name, prepare := range map[string]func(*net.TCPConn) net.Conn{
		"plain": func(c *net.TCPConn) net.Conn { return c },
		"small buffer": func(c *net.TCPConn) net.Conn {
			_ = c.SetWriteBuffer(48 << 10)
			return c
		},
		"bridged": func(c *net.TCPConn) net.Conn { return &dribbler{Conn: c} },
	} {
		t.Run(name, func(t *testing.T) {
			transporttest.Run(t, transporttest.Target{Remote: true, NoPins: true, Connect: func(t *testing.T) (a, b *transporttest.End) {
				dialled, accepted := transporttest.SocketPair(t)
				return newEnd(t, prepare(dialled.(*net.TCPConn))), newEnd(t, prepare(accepted.(*net.TCPConn)))
			}})
		})
	}
}

// packetOf encodes a packet as docs/protocol.md describes it.
func packetOf(kind wire.Kind, size, headerLen int, rest ...[]byte) []byte {
	head := binary.LittleEndian.AppendUint64(nil, uint64(size))
	head = append(binary.LittleEndian.AppendUint16(head, uint16(headerLen)), 0, byte(kind))
	return append(head, slices.Concat(rest...)...)
}

// The kinds of packet that are not frames.
const (
	kindRead wire.Kind = 64 + iota
	kindWrite
	kindFetchAdd
	_
	kindAnswer
)

func TestAPacketHasTheDocumentedBytes(t *testing.T) {
	raw, accepted := transporttest.SocketPair(t)
	defer raw.Close()
	end := newEnd(t, accepted)
	end.Push(transport.Now, func() {
		f := transport.SendControl(end.Link, wire.KindAnnounce, wire.FlagLazy, wire.Control{ID: 1, Length: 2})
		f.Body, f.HeaderLen, f.Confirm = append(f.Body, "payloadhead"...), 4, true
	})
	want := "\x07\x00\x00\x00" + "\x00\x00\x00\x00" + "\x04\x00" + "\x04" + "\x87" +
		string((&wire.Control{ID: 1, Length: 2}).Append(nil)) + "head" + "payload"
	got := make([]byte, len(want))
	_, err := io.ReadFull(raw, got)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func TestABrokenRuleEndsTheLinkAfterTheFramesBeforeIt(t *testing.T) {
	control := make([]byte, wire.ControlSize)
	for want, bad := range map[string][]byte{
		"kind 0":               packetOf(0, 0, 0),
		"kind 70":              packetOf(70, 0, 0),
		"with a header of 257": packetOf(wire.KindData, 0, 257),
		"and 1073741824 bytes": packetOf(wire.KindData, 1<<30, 0),
		"and 65537 bytes":      packetOf(wire.KindPack, 65537, 0),
		"was not asked":        packetOf(kindAnswer, 0, 0, control),
		"where 0 were due":     packetOf(kindRead, 5, 0, control),
		"not open to it":       packetOf(kindFetchAdd, 0, 0, control),
	} {
		t.Run(want, func(t *testing.T) {
			raw, accepted := transporttest.SocketPair(t)
			defer raw.Close()
			end := newEnd(t, accepted)
			_, err := raw.Write(slices.Concat(packetOf(wire.KindData, 10, 0, pattern(1, 10)), bad))
			require.NoError(t, err)
			err = end.AwaitFreed()
			require.ErrorIs(t, err, wire.ErrProtocol)
			require.ErrorContains(t, err, want)
			end.Expect(1, 10)
		})
	}
}

func TestAPeerThatAsksAndNeverReadsIsCutOff(t *testing.T) {
	raw, accepted := transporttest.SocketPair(t)
	defer raw.Close()
	end := newEnd(t, accepted)
	target := end.Foreign(make([]byte, 1<<20))
	defer target.Block.Unref()
	var read []byte
	end.Locked(func() {
		exposure := end.Remote.Expose(target, transport.Use{Rights: driver.AccessRemoteRead}, nil)
		op := transporttest.At(driver.OpRead, target, target, exposure)
		read = packetOf(kindRead, 0, 0, (&wire.Control{Key: op.Key, Addr: op.Addr, Length: 1 << 20}).Append(nil))
	})
	_, _ = raw.Write(slices.Repeat(read, 1<<17)) // it fails once the link has ended
	require.ErrorContains(t, end.AwaitFreed(), "does not take them")
}

// FuzzSocket writes anything to a link that has memory exposed and a read under way. The link ends, gives
// all its memory back, and writes nothing beside what it exposed.
func FuzzSocket(f *testing.F) {
	control := (&wire.Control{Key: 1, Length: 8}).Append(nil)
	f.Add(slices.Concat(packetOf(wire.KindData, 3, 2, []byte("hhppp")), packetOf(wire.KindCredit|0x80, 0, 0, control)), uint8(5))
	f.Add(slices.Concat(packetOf(kindAnswer, 8, 0, control, pattern(0, 8)), packetOf(kindWrite, 4, 0, control, pattern(0, 4))), uint8(40))
	f.Add(slices.Concat(packetOf(wire.KindPiece, 20_000, 0, control, pattern(0, 20_000)), packetOf(kindRead, 0, 0, control)), uint8(0))
	f.Fuzz(func(t *testing.T, data []byte, cut uint8) {
		raw, accepted := transporttest.SocketPair(t)
		defer raw.Close()
		end := newEnd(t, accepted)
		whole := end.Foreign(pattern(0, 192))
		defer whole.Block.Unref()
		middle := whole
		middle.Data = whole.Data[64:128]
		end.Locked(func() {
			end.Remote.Expose(middle, transport.Use{Rights: driver.AccessRemoteRead | driver.AccessRemoteWrite | driver.AccessRemoteAtomic}, nil)
		})
		end.Post(transport.Operation{Op: driver.OpRead, Local: end.Foreign(make([]byte, 8))})

		first := min(int(cut), len(data))
		_, _ = raw.Write(data[:first]) // these fail once the link has had enough
		end.Queue.Drain()
		_, _ = raw.Write(data[first:])
		_ = raw.(*net.TCPConn).CloseWrite()
		require.Error(t, end.AwaitFreed())
		require.Equal(t, pattern(0, 192)[:64], whole.Data[:64])
		require.Equal(t, pattern(0, 192)[128:], whole.Data[128:])
	})
}
