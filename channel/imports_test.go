package channel

import (
	"go/build"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestChannelDoesNotImportTheSoftDevice(t *testing.T) {
	if _, err := os.Stat("doc.go"); err != nil {
		t.Skip("the test binary runs away from its source")
	}
	everyFile := build.Default
	everyFile.UseAllFiles = true
	pkg, err := everyFile.ImportDir(".", 0)
	require.NoError(t, err)
	const internal = "github.com/verbena-rdma/verbena/internal/"
	require.Contains(t, pkg.Imports, internal+"session")
	require.NotContains(t, pkg.Imports, internal+"driver/soft")
}
