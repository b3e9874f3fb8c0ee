package channel

import (
	"embed"
	"go/parser"
	"go/token"
	"io/fs"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// The sources are embedded, since the test binary also runs where they are not.
//
//go:embed *.go
var sources embed.FS

func TestChannelDoesNotImportTheSoftDevice(t *testing.T) {
	names, err := fs.Glob(sources, "*.go")
	require.NoError(t, err)
	importers := map[string][]string{}
	for _, name := range names {
		if strings.HasSuffix(name, "_test.go") {
			continue
		}
		text, err := sources.ReadFile(name)
		require.NoError(t, err)
		file, err := parser.ParseFile(token.NewFileSet(), name, text, parser.ImportsOnly)
		require.NoError(t, err)
		for _, spec := range file.Imports {
			path := strings.Trim(spec.Path.Value, `"`)
			importers[path] = append(importers[path], name)
		}
	}
	const internal = "github.com/verbena-rdma/verbena/internal/"
	require.NotEmpty(t, importers[internal+"session"])
	require.Empty(t, importers[internal+"driver/soft"])
}
