//go:build linux

package channel

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// inject sends a frame on a connection's first queue pair, behind the back of its rails.
func inject(c *Conn, kind wire.Kind, flags wire.Flags, control wire.Control, payload []byte) {
	parts := c.bond.First().Parts()
	parts.SendLock.Lock()
	defer parts.SendLock.Unlock()
	f := transport.SendControl(parts.Link, kind, flags, control)
	f.Body = append(f.Body, payload...)
	parts.Link.Push(transport.Now)
}

func railEnd(c *Conn) []byte {
	address := fabric.Candidate{Device: "soft1", Port: 1, LinkLayer: driver.LinkSoft, MTU: 1024}
	return (&wire.RailEnd{Attach: *c.bond.First().Attach(), Address: address}).Append(nil)
}

func TestAPeerThatBreaksTheRulesOfRailsIsCutOff(t *testing.T) {
	playedOnly(t)
	for name, test := range map[string]struct {
		kind    wire.Kind
		control wire.Control
		end     bool
	}{
		"confirms too much":         {kind: wire.KindAck, control: wire.Control{Offset: 1000}},
		"resumes after a gap":       {kind: wire.KindResume, control: wire.Control{ID: 1, Offset: 1000}},
		"ends a key that is not":    {kind: wire.KindForgetKey, control: wire.Control{ID: 1}},
		"accepts unasked":           {kind: wire.KindPrivateAccept, end: true},
		"describes nothing":         {kind: wire.KindPrivateOpen},
		"wants rails as the client": {kind: wire.KindRailWant},
		"opens the first rail":      {kind: wire.KindRailOpen, control: wire.Control{ID: 1}, end: true},
		"opens beyond the hello":    {kind: wire.KindRailOpen, control: wire.Control{ID: 9, Length: 99}, end: true},
		"accepts as the client":     {kind: wire.KindRailAccept, control: wire.Control{ID: 1}, end: true},
		"gives up an unknown rail":  {kind: wire.KindRailDown, control: wire.Control{ID: 9}},
	} {
		for nics := range 2 {
			t.Run(name, func(t *testing.T) {
				checkResources(t)
				client, server := pair(t, onNICs(newNICs(nics+1)))
				var payload []byte
				if test.end {
					payload = railEnd(client)
				}
				inject(client, test.kind, 0, test.control, payload)
				<-server.Done()
				require.ErrorIs(t, server.Err(), ErrProtocol)
			})
		}
	}
}

// FuzzRailFrames lets a peer say anything about rails. The connection may end, but must free all that it holds.
func FuzzRailFrames(f *testing.F) {
	f.Add(true, true, []byte{2, 1, 0, 0, 3, 1, 0, 0, 11, 2, 0, 0})
	f.Add(true, false, []byte{9, 5, 1, 1, 11, 5, 0, 0, 6, 0, 0, 1})
	f.Add(false, true, []byte{6, 0, 0, 1, 3, 1, 0, 0, 0, 0, 0, 0})
	f.Fuzz(func(t *testing.T, rails, fromClient bool, script []byte) {
		checkResources(t)
		config := onNICs(newNICs(map[bool]int{false: 1, true: 2}[rails]))
		config.Linger, config.PeerTimeout, config.MaxPinned = 50*time.Millisecond, 400*time.Millisecond, 2<<20
		rogue, victim := pair(t, config)
		if !fromClient {
			rogue, victim = victim, rogue
		}
		grantTo(t, rogue, victim, whole(t, victim.ep, mapMemory(t, 4096), true), AllowRead)
		for ; len(script) >= 4; script = script[4:] {
			kind := wire.KindPing + wire.Kind(script[0])%(wire.KindRailDown-wire.KindPing+1)
			payload := []byte{script[1], 0, 0, 0}
			if script[3]&1 != 0 {
				payload = railEnd(rogue)
			}
			control := wire.Control{ID: uint32(script[1] % 8), Offset: uint64(script[2] % 4), Length: uint64(script[2] >> 6)}
			inject(rogue, kind, wire.Flags(script[3])&wire.FlagRefused, control, payload)
		}
		_ = rogue.Close() // it may have been cut off
		<-victim.Done()
	})
}
