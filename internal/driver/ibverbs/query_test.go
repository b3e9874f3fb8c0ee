//go:build linux && cgo

package ibverbs

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAPortsSpeedIsItsLanesTimesTheirs(t *testing.T) {
	for name, c := range map[string]struct {
		width, speed uint8
		extended     uint32
		want         float64
	}{
		"1X SDR":                   {1, 1, 0, 2.5},
		"2X HDR":                   {16, 64, 64, 100},
		"4X NDR on an old library": {2, 128, 0, 400},
		"4X XDR":                   {2, 128, 256, 800},
		"beyond XDR":               {2, 128, 512, 400},
		"unknown":                  {0, 0, 0, 0},
	} {
		require.Equal(t, c.want, portGbps(c.width, c.speed, c.extended), name)
	}
}
