//go:build linux && cgo

package ibverbs

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAProviderIsNamedByTheFileThatHoldsItsCode(t *testing.T) {
	for _, c := range []struct {
		file   string
		vendor uint32
		want   string
	}{
		{"libbnxt_re-rdmav34.so", 0x14e4, "bnxt_re"},
		{"libmlx5.so.1.24.44.0", 0x2c9, "mlx5"},
		{"librxe-rdmav34.so", 0, "rxe"},
		{"libmana-rdmav34.so", 0, "mana"},
		{"libibverbs.so.1", softRoCEVendor, "rxe"},
		{"libibverbs.so.1", 0, ""},
		{"", 0, ""},
	} {
		require.Equal(t, c.want, providerName(c.file, c.vendor), c.file)
	}
}
