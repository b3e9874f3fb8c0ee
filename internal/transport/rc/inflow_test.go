//go:build linux

package rc

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestOnlyAPeerThatAgreedGetsBareFrames(t *testing.T) {
	for agreed, want := range map[bool]int{true: 1, false: 0} {
		n := newNode(t, setup{bare: agreed})
		a, b := connect(n, newNode(t, setup{bare: agreed}))
		a.Send(a.Alloc(pattern(0, 4096)))
		b.Expect(0, 4096)
		require.Equal(t, want, n.nic.seen().bareFrames)

		b.Send(b.Alloc(pattern(1, 4096)))
		a.Expect(1, 4096)
		a.Send(a.Alloc(pattern(2, 4096)))
		b.Expect(2, 4096)
		require.Equal(t, want, n.nic.seen().bareFrames, "credit travels in a trailer")
	}
}

func TestABareFrameMustBeTheOneThatIsDue(t *testing.T) {
	const id, due, credit = 1<<20 + 7, 1<<12 + 3, 99
	for name, c := range map[string]struct {
		tag                 wire.BareTag
		length              int
		state               inflowState
		delivered, violates bool
	}{
		"the one":           {tag: wire.NewBareTag(id, due), length: wire.MaxPayload, state: expectFrames, delivered: true},
		"an earlier link's": {tag: wire.NewBareTag(id-1, due), state: expectFrames},
		"out of order":      {tag: wire.NewBareTag(id, due+1), state: expectFrames, violates: true},
		"too long":          {tag: wire.NewBareTag(id, due), length: wire.MaxPayload + 1, state: expectFrames, violates: true},
		"before the probe":  {tag: wire.NewBareTag(id, due), state: expectProbe, violates: true},
	} {
		t.Run(name, func(t *testing.T) {
			l := &Link{id: id, path: Path{BareFrames: true}, inflow: inflow{state: c.state, nextFrame: due, consumed: credit}}
			wc := driver.WC{Op: driver.WCRecv, Flags: driver.WCHasImm, Imm: uint32(c.tag), Length: uint32(c.length)}
			var f wire.Frame
			delivered, err := l.parse(&wc, make([]byte, slotSize), &f)
			require.Equal(t, c.delivered, delivered)
			require.Equal(t, c.violates, err != nil, "%v", err)
			if delivered {
				require.Equal(t, wire.Trailer{Kind: wire.KindData, Consumed: credit}, f.Trailer)
				require.Len(t, f.Payload, c.length)
			}
		})
	}
}
