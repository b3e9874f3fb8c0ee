//go:build linux

package channel

import (
	"context"
	"errors"
	"io"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/noise"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A misdeed has a connection send what its own rules would not let it. It runs under the send lock.
type misdeed func(c *rogueConn)

func frameOf(kind wire.Kind, flags wire.Flags, control wire.Control, body []byte) misdeed {
	return func(c *rogueConn) {
		f := transport.SendControl(c.parts.Link, kind, flags, control)
		f.Body = append(f.Body, body...)
	}
}

func inTurn(acts ...misdeed) misdeed {
	return func(c *rogueConn) {
		for _, act := range acts {
			act(c)
		}
	}
}

func (c *rogueConn) misbehave(act misdeed) { c.sending(func() { act(c) }) }

// skipNumber gives a frame the number of the one after it.
func skipNumber(data []byte) []byte {
	var f wire.Frame
	if err := f.Parse(data); err != nil {
		panic(err)
	}
	f.Sequence++
	return wire.AppendEnd(slices.Concat(f.Payload, f.Header), len(f.Header), &f.Control, f.Trailer)
}

func TestBrokenRuleEndsThatConnectionOnly(t *testing.T) {
	none := wire.Control{}
	message := frameOf(wire.KindData, 0, none, noise.Bytes(0, defaultWindow/5))
	credit := frameOf(wire.KindCredit, 0, none, nil)
	announce := frameOf(wire.KindAnnounce, 0, wire.Control{ID: 1, Length: 100_000}, nil)
	eachTransport(t, func(t *testing.T, config Config) {
		config.Window = defaultWindow
		var spy deviceSpy
		ln := listen(t, open(t, config))
		if onQueuePair(config) {
			config = spy.in(config)
		}
		ep := open(t, config)
		// A credit frame is short, so the spy can change it.
		rewritten := func(rewrite func(frame []byte) []byte) misdeed {
			return inTurn(func(c *rogueConn) { spy.rewriteNext(c.queuePair, rewrite) }, credit)
		}
		rawSend := func(data []byte) misdeed { return rewritten(func([]byte) []byte { return data }) }
		bystander, bystanderPeer := connect(t, ep, ln)
		misdeeds := map[string]misdeed{
			"frame of kind 99":        frameOf(99, 0, none, nil),
			"malformed pack":          frameOf(wire.KindPack, 0, none, []byte{200, 0, 0, 0, 1}),
			"beyond its credit":       inTurn(message, message, message, message, message, message),
			"never spent":             inTurn(func(c *rogueConn) { c.extraCredit = 1 }, message),
			"after its last":          inTurn(frameOf(wire.KindFin, 0, none, nil), message),
			"close that was not":      frameOf(wire.KindFinAck, 0, none, nil),
			"length 2147483648":       frameOf(wire.KindAnnounce, wire.FlagLazy, wire.Control{ID: 1, Length: 2 << 30}, nil),
			"length 1048576":          frameOf(wire.KindAnnounce, 0, wire.Control{ID: 1, Length: 1 << 20}, nil),
			"length 100001":           inTurn(announce, frameOf(wire.KindOffer, 0, wire.Control{ID: 1, Length: 100_001}, nil)),
			"offset 99999":            inTurn(announce, frameOf(wire.KindPiece, 0, wire.Control{ID: 1, Offset: 99_999}, noise.Bytes(0, 10))),
			"kind 12 for id 1":        inTurn(announce, frameOf(wire.KindCommit, 0, wire.Control{ID: 1}, nil)),
			"kind 8 for id 5":         frameOf(wire.KindPull, 0, wire.Control{ID: 5}, nil),
			"kind 16 for id 1":        frameOf(wire.KindRevoked, 0, wire.Control{ID: 1}, nil),
			"changed its window from": inTurn(func(c *rogueConn) { c.extraWindow = wire.MaxWindow }, credit),
			"not given up":            frameOf(wire.KindYielded, 0, none, nil),
			"kind 17 for id 1":        frameOf(wire.KindLoan, 0, wire.Control{ID: 1}, noise.Bytes(0, 10)),
		}
		if onQueuePair(config) { // the native transports' own tests change their bytes
			misdeeds["frame of 3 bytes"] = rawSend(noise.Bytes(0, 3))
			misdeeds["frame of kind 0"] = rawSend(make([]byte, 40))
			misdeeds["was due"] = rewritten(skipNumber)
		}
		for want, act := range misdeeds {
			t.Run(want, func(t *testing.T) {
				client, server := connectRogue(t, ep, ln)
				send(t, client.Conn, 1, 10)
				require.NoError(t, client.Flush(testContext(t)))
				client.misbehave(act)
				<-server.Done()
				require.ErrorIs(t, server.Err(), ErrProtocol)
				require.ErrorContains(t, server.Err(), want)
				expect(t, server, 1, 10)
				<-client.Done()
				require.NotEqual(t, io.EOF, client.Err())
			})
		}
		send(t, bystander, 1, 1)
		expect(t, bystanderPeer, 1, 1)
	})
}

func TestAWindowThatIsGivenUpStaysChargedWhileItIsFull(t *testing.T) {
	checkResources(t)
	client, server := connectRogue(t, open(t, Config{}), listen(t, open(t, Config{})))
	for i := range 3 {
		sent := sendAsync(testContext(t), t, client.Conn, i, 1<<20)
		expect(t, server, i, 1<<20)
		require.NoError(t, <-sent)
	}
	send(t, client.Conn, 3, 1<<20)
	client.deaf.Store(true)
	client.misbehave(frameOf(wire.KindYield, 0, wire.Control{}, nil))
	client.await(t, wire.KindYielded, 1)
	require.GreaterOrEqual(t, defaultWindow+windowGrowth(server.ep), 1<<20)
	client.Abort()
}

func TestLargeMessageThatStopsMovingEndsTheConnection(t *testing.T) {
	checkResources(t)
	client, server := connectRogue(t, open(t, Config{}), listen(t, open(t, Config{PeerTimeout: time.Hour})))
	b := alloc(t, client.Conn, 0, 1)
	defer b.Release()
	client.misbehave(frameOf(wire.KindAnnounce, 0, wire.Control{ID: 1, Length: 100_000}, nil))
	send(t, client.Conn, 1, 10) // must not be delivered past the gap
	for i := range 5 {
		client.misbehave(frameOf(wire.KindPiece, 0, wire.Control{ID: 1, Offset: uint64(i)}, noise.Bytes(0, 1))) // a trickle
		g, err := client.Grant(testContext(t), b, AllowRead)
		require.NoError(t, err)
		_, err = server.OpenGrant(testContext(t), g.Token()) // so the piece has been handled, and the peer is alive
		require.NoError(t, err)
		server.session.Tick(3, time.Hour)
	}
	_, err := server.Recv(testContext(t))
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
	require.ErrorContains(t, err, "no progress")
}

// FuzzPeerFrames has a peer send any sequence of well-framed nonsense, while a large message and a
// grant are open. Whatever it does, the other side's calls return and everything is given back.
func FuzzPeerFrames(f *testing.F) {
	f.Add([]byte{byte(wire.KindAnnounce), 0, 1, 0, 9, 0, byte(wire.KindPiece), byte(wire.FlagLast), 1, 0, 0, 9})
	f.Add([]byte{byte(wire.KindPull), byte(wire.FlagCopy), 1, 3, 0, 0, byte(wire.KindDone), 0, 1, 0, 0, 0})
	f.Add([]byte{byte(wire.KindAnnounce), byte(wire.FlagLazy), 1, 0, 9, 0, byte(wire.KindWithdraw), 0, 1, 0, 0, 0})
	f.Add([]byte{byte(wire.KindGrant), 0, 1, 1, 9, 0, byte(wire.KindRevoke), 0, 1, 0, 0, 0, byte(wire.KindFin), 2, 0, 0, 0, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		checkResources(t)
		config := Config{Transport: SHM, Window: 128 << 10, Linger: 100 * time.Millisecond, MaxPinned: rc.MinPinned}
		hooks.Of(&config).SoftDevice = len(script)%2 == 1
		client, server := connectRogue(t, open(t, config), listen(t, open(t, config)))
		client.deaf.Store(true)
		ctx, cancel := context.WithCancel(t.Context())
		b := alloc(t, server, 0, 200_000)
		_, err := server.Grant(ctx, b, AllowRead)
		require.NoError(t, err)
		sent := async(func() error { return server.Send(ctx, b) })
		drained := async(func() error {
			for {
				m, err := server.Recv(ctx)
				if err != nil {
					return err
				}
				m.Release()
			}
		})
		const kinds = 64 // those from here on are packets, which the transports' own fuzzers make
		for ; len(script) >= 6; script = script[6:] {
			control := wire.Control{ID: uint32(script[2]), Offset: uint64(script[3]), Length: uint64(script[4])}
			client.misbehave(frameOf(wire.Kind(script[0]%kinds), wire.Flags(script[1]), control, noise.Bytes(0, int(script[5]))))
			_ = client.Flush(ctx) // fails once the peer has had enough
		}
		cancel()
		_, _ = <-sent, <-drained // any outcome will do
		client.discard(errors.New("the script is over"))
		_ = server.Close()
		require.Zero(t, server.ep.Stats().BuffersInUse+lazyBytes(server.ep))
	})
}
