package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var sample = map[string]string{
	"go.mod": "module example.invalid/m\ngo 1.26\n",
	"public/public.go": `package public
import "example.invalid/m/internal/inner"
type Error = inner.Error
type Handle inner.Handle
type Set[T any] struct{ items []T }
func (s *Set[T]) Add(T) {}
const Limit = 8
func Open() {}
`,
	"internal/inner/inner.go": `package inner
type Error struct{ Vendor int; Detail Detail; secret int }
func (Error) Timeout() bool { return false }
type Detail struct{ Depth int }
type Handle struct{ id int }
func Helper() {}
`,
}

func writeSample(t *testing.T, folder, from, to string) {
	found := false
	for name, text := range sample {
		found = found || strings.Contains(text, from)
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(folder, name)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(folder, name), []byte(strings.Replace(text, from, to, 1)), 0o600))
	}
	require.True(t, found)
}

func TestTheCheckFailsOnWhatUsersCanSeeAndOnNothingElse(t *testing.T) {
	folder := t.TempDir()
	baseline := filepath.Join(folder, "baseline.txt")
	writeSample(t, folder, "", "")
	require.NoError(t, run(folder, baseline, true))
	for _, change := range []struct{ from, to, report string }{
		{"func Open() {}", "", "Open: removed"},
		{"Add(T)", "Add(T, int)", "Add: changed"},
		{"Limit = 8", "Limit = 9", "Limit: value changed"},
		{"Vendor int;", "", "Error.Vendor: removed"},
		{"Timeout()", "timeout()", "Error.Timeout: removed"},
		{"Depth int", "Depth uint", "Detail.Depth: changed"},
		{"id int", "id []int", "Handle: old is comparable"},
		{"func Open() {}", "func Open() {}; func Close() {}", "Close: added"},
		{"func Helper() {}", "", ""},
		{"secret int", "other string", ""},
	} {
		writeSample(t, folder, change.from, change.to)
		if err := run(folder, baseline, false); change.report == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, change.report)
		}
	}
}
