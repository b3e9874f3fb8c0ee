package rpc_test

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyRPCDependsOnAnts(t *testing.T) {
	if os.Getenv("VERBENA_TEST_RDMA") == "1" {
		t.Skip("the tests on real RDMA run without the Go toolchain")
	}
	const module, ants, goleak = "github.com/verbena-rdma/verbena", "github.com/panjf2000/ants/v2", "go.uber.org/goleak"
	const antsNeeds = "golang.org/x/sync"
	allowed := map[string][]string{"rpc": {ants, antsNeeds}, "verbenatest": {goleak}}

	// Each line is a package outside the standard library, its module, and all that it imports.
	command := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f",
		`{{if not .Standard}}{{.ImportPath}} {{.Module.Path}} {{join .Deps " "}}{{end}}`, module+"/...")
	command.Stderr = os.Stderr
	output, err := command.Output()
	require.NoError(t, err)
	moduleOf, needs := map[string]string{}, map[string][]string{}
	for line := range strings.Lines(string(output)) {
		fields := strings.Fields(line)
		moduleOf[fields[0]], needs[fields[0]] = fields[1], fields[2:]
	}
	require.Contains(t, needs[module+"/rpc"], ants)
	require.Contains(t, needs, module+"/channel")

	// An internal package counts through the public ones that import it.
	for path, dependencies := range needs {
		name, ours := strings.CutPrefix(path, module+"/")
		top, _, _ := strings.Cut(name, "/")
		if !ours || slices.Contains([]string{"internal", "cmd", "examples", "benchmarks"}, top) {
			continue
		}
		for _, dependency := range dependencies {
			assert.Contains(t, append([]string{"", module, "golang.org/x/sys"}, allowed[top]...), moduleOf[dependency],
				"%s imports %s", name, dependency)
		}
	}
}
