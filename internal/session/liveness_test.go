//go:build linux

package session

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestAPeerIsAskedEarlyAndIsDeadAtTheFirstTickAfterAWholeTimeout(t *testing.T) {
	const limit = 8
	withFixture(t, func(t *testing.T, f *fixture) {
		f.returnCredit(0)
		f.Tick(limit, time.Minute) // the peer may have spoken just before this one
		for ticks := 1; ticks <= limit; ticks++ {
			require.NoError(t, f.link.Cause())
			f.Tick(limit, time.Minute)
			if sent := f.sentKinds(); ticks == limit/4 {
				require.Equal(t, []wire.Kind{wire.KindCredit}, sent)
			} else {
				require.Empty(t, sent)
			}
		}
		require.ErrorIs(t, f.link.Cause(), syscall.ETIMEDOUT)
	})
}
