//go:build linux

// Package docs holds the tests of the manual.
package docs

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func TestReadmeProgramPrintsWhatItSays(t *testing.T) {
	programs := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(read(t, "../README.md"), -1)
	require.Len(t, programs, 1)
	source := filepath.Join(t.TempDir(), "main.go")
	require.NoError(t, os.WriteFile(source, []byte(programs[0][1]), 0o600))
	run := exec.CommandContext(t.Context(), "go", "run", source)
	run.Env = append(os.Environ(), "VERBENA_TRANSPORT=")
	out, err := run.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Equal(t, "hello over shm\n", string(out))
	require.Contains(t, programs[0][1], "// "+string(out))
}

func anchors(page string) (found []string) {
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(page, -1) {
		words := regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading[1]), "")
		found = append(found, strings.ReplaceAll(words, " ", "-"))
	}
	return found
}

func TestLinksLeadSomewhereAndReachEveryPage(t *testing.T) {
	pages, err := filepath.Glob("*.md")
	require.NoError(t, err)
	readme := read(t, "../README.md")
	for _, page := range pages {
		require.Contains(t, readme, "(docs/"+page+")")
	}
	for _, page := range append(pages, "../README.md", "../CONTRIBUTING.md") {
		for _, link := range regexp.MustCompile(`\]\(([\w./-]*)(?:#([\w-]+))?\)`).FindAllStringSubmatch(read(t, page), -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			_, err := os.Stat(target)
			require.NoError(t, err, "in %s", page)
			if link[2] != "" {
				require.Contains(t, anchors(read(t, target)), link[2], "in %s", page)
			}
		}
	}
}
