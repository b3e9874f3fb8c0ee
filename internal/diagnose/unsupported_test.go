package diagnose

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func TestUnsupportedKindsAreNamed(t *testing.T) {
	for text, device := range map[string]driver.DeviceAttr{
		"siw0 is an iWARP device":  {Name: "siw0", Provider: "siw", IWARP: true},
		"enable_roce":              {Name: "irdma0", Provider: "irdma", IWARP: true},
		"EFA is not supported":     {Name: "rdmap0s6", Provider: "efa", Quirks: driver.QuirkNoRC},
		"x0 has no reliable conne": {Name: "x0", Quirks: driver.QuirkNoRC},
	} {
		require.ErrorContains(t, Unsupported(device), text)
	}
	require.Nil(t, Unsupported(driver.DeviceAttr{Name: "irdma0", Provider: "irdma"}))
}

func TestAnOldLibraryKeepsItsOwnRemedy(t *testing.T) {
	old := &driver.OldLibraryError{Library: "libibverbs.so.1", Release: driver.Release{Major: 28}}
	require.Same(t, old, Host{Root: t.TempDir()}.Explain(old))
}
