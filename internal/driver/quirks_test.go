package driver

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestBroadcomsInlineSendsAreTrustedByRelease(t *testing.T) {
	for file, trusted := range map[string]bool{
		"libibverbs.so.1.14.46.0": true, "libibverbs.so.1.14.47.0": false, "libibverbs.so.1.14.47.5": false,
		"libibverbs.so.1.14.47.6": true, "libibverbs.so.1.14.50.0": false, "libibverbs.so.1.14.56.0": false,
		"libibverbs.so.1.14.56.1": true, "libibverbs.so.1.14.57.0": true, "libibverbs.so.1": false, "": false,
	} {
		require.Equal(t, trusted, !QuirksOf("bnxt_re", ReleaseOf(file)).Has(QuirkNoInline), file)
	}
	require.Zero(t, QuirksOf("", Release{}))
}

func TestTheManualListsEveryQuirk(t *testing.T) {
	page, err := os.ReadFile("../../docs/hardware.md")
	require.NoError(t, err)
	for _, k := range KnownQuirks {
		require.NotContains(t, k.Quirk.String(), "0x", "it has no name")
		require.Contains(t, string(page), fmt.Sprintf("| `%s` | `%v` | %s |", k.Provider, k.Quirk, k.Releases))
	}
}
