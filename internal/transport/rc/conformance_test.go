//go:build linux

package rc

import (
	"os"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/transport/transporttest"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func likeSoftRoCE(m *soft.Model) {
	m.Attr.Capabilities &^= driver.CapWindowBounds | driver.CapPipelinedBinds
}

func likeMellanox(m *soft.Model) { m.PurgeCompletions, m.ReuseQPNumbers = true, true }

func withLeastLimits(m *soft.Model) {
	m.Attr.MaxSGE, m.Attr.MaxQPDepth, m.Attr.MaxCQEntries, m.MaxInline = 1, 4, 8, 0
}

func withoutSRQ(m *soft.Model) { m.Attr.MaxSRQDepth = 0 }

func runConformance(t *testing.T, s setup) {
	transporttest.Run(t, transporttest.Target{
		Remote:  true,
		Connect: func(t *testing.T) (a, b *transporttest.End) { return connect(newNode(t, s), newNode(t, s)) },
	})
}

func TestConformance(t *testing.T) {
	for name, s := range map[string]setup{
		"shm":               {kind: wire.SHM},
		"tcp":               {kind: wire.TCP},
		"fast NIC":          {gbps: fastGbps, model: likeMellanox, bare: true},
		"old peer":          {gbps: fastGbps},
		"Soft-RoCE":         {model: likeSoftRoCE, maxPinned: 6 << 20, lockLimited: true},
		"least NIC":         {model: withLeastLimits, maxPinned: MinPinned},
		"no SRQ":            {gbps: fastGbps, model: withoutSRQ, bare: true},
		"no SRQ, old peer":  {model: withoutSRQ, uncredited: true},
		"no SRQ, least NIC": {model: func(m *soft.Model) { withLeastLimits(m); withoutSRQ(m); likeSoftRoCE(m) }, maxPinned: MinPinned},
	} {
		t.Run(name, func(t *testing.T) { runConformance(t, s) })
	}
}

func TestConformanceWhenOnlyOneEndHasASharedReceiveQueue(t *testing.T) {
	for name, ends := range map[string][2]setup{"the first": {{}, {model: withoutSRQ}}, "the second": {{model: withoutSRQ}, {}}} {
		t.Run(name, func(t *testing.T) {
			transporttest.Run(t, transporttest.Target{
				Remote:  true,
				Connect: func(t *testing.T) (a, b *transporttest.End) { return connect(newNode(t, ends[0]), newNode(t, ends[1])) },
			})
		})
	}
}

func TestConformanceOnARealNIC(t *testing.T) {
	if os.Getenv("VERBENA_TEST_RDMA") != "1" {
		t.Skip("needs an RDMA device and VERBENA_TEST_RDMA=1")
	}
	t.Run("bare frames", func(t *testing.T) { runConformance(t, setup{realNIC: true, bare: true}) })
	t.Run("no SRQ", func(t *testing.T) { runConformance(t, setup{realNIC: true, bare: true, noSRQ: true}) })
	t.Run("old peer", func(t *testing.T) { runConformance(t, setup{realNIC: true}) })
}
