//go:build !linux || !cgo

package ibverbs

import (
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEveryEntryNamesWhatTheBuildLacks(t *testing.T) {
	_, listErr := Driver{}.List()
	_, openErr := Driver{}.Open("rxe0")
	_, cmErr := OpenCM()
	for _, err := range []error{listErr, openErr, cmErr} {
		require.ErrorIs(t, err, errors.ErrUnsupported)
		if runtime.GOOS == "linux" {
			require.ErrorContains(t, err, "CGO_ENABLED=0")
		} else {
			require.ErrorContains(t, err, runtime.GOOS)
		}
	}
	require.Empty(t, Version())
}
