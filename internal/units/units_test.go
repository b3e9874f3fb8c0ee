package units

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestSizesAreReadAsTyped(t *testing.T) {
	for text, want := range map[string]int{
		"0": 0, "64": 64, "64B": 64, "64k": 64 << 10, " 64 KiB ": 64 << 10, "64KB": 64 << 10,
		"1.5MiB": 3 << 19, "256Mi": 256 << 20, "1g": 1 << 30, "1025": 1025,
	} {
		got, err := ParseSize(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
		again, err := ParseSize(Size(got))
		require.NoError(t, err, text)
		require.Equal(t, want, again, text)
	}
	require.Equal(t, "1536KiB", Size(3<<19))
}

func TestBadSizesAreRefusedWithTheValidForms(t *testing.T) {
	for _, text := range []string{"", "k", "-1", "1.5", "64x", "1e3", "1..2k", "99999999999999999999", "64k2"} {
		_, err := ParseSize(text)
		require.ErrorContains(t, err, "64KiB", text)
	}
}

func TestQuantitiesHaveThreeDigits(t *testing.T) {
	for ns, want := range map[float64]string{0: "0.00 ns", 312: "312 ns", 999.6: "1.00 µs", 22_340: "22.3 µs", 2e12: "2000 s"} {
		require.Equal(t, want, Nanoseconds(ns))
	}
	require.Equal(t, "8.31 GB/s", Scaled(8.314e9, "B/s"))
}
