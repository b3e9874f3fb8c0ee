package hardware

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAckTimeoutRoundsUpAndIsNeverUnlimited(t *testing.T) {
	for code := uint8(1); code <= 31; code++ {
		exact := ackTimeoutUnit << code
		require.Equal(t, code, AckTimeout(exact))
		require.Equal(t, min(code+1, 31), AckTimeout(exact+1))
	}
	require.EqualValues(t, 1, AckTimeout(0))
	require.EqualValues(t, 1, AckTimeout(time.Nanosecond))
	require.EqualValues(t, 31, AckTimeout(math.MaxInt64))
}

func TestAckTimeoutWithinLeavesTimeForEveryRetry(t *testing.T) {
	for code := uint8(15); code <= 22; code++ {
		exact := (Retries + 1) * (ackTimeoutUnit << code)
		require.Equal(t, code, AckTimeoutWithin(exact, "mlx5"))
		require.Equal(t, code-1, AckTimeoutWithin(exact-1, "mlx5"))
	}
	require.EqualValues(t, 14, AckTimeoutWithin(0, "mlx5"))
	require.EqualValues(t, 16, AckTimeoutWithin(0, "rxe"))
	require.EqualValues(t, 22, AckTimeoutWithin(time.Hour, "mlx5"))
}
