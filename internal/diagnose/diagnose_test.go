//go:build linux

package diagnose

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type files map[string]string

func (f files) with(more files) files {
	all := maps.Clone(f)
	maps.Copy(all, more)
	return all
}

func (f files) host(t *testing.T) Host {
	root := t.TempDir()
	for name, text := range f {
		require.NoError(t, os.MkdirAll(filepath.Dir(root+name), 0o755))
		require.NoError(t, os.WriteFile(root+name, []byte(text+"\n"), 0o644))
	}
	return Host{Root: root}
}

type unusable string

func (u unusable) Error() string          { return string(u) + " is unusable" }
func (u unusable) Unwrap() error          { return driver.ErrNoDevice }
func (u unusable) UnusableDevice() string { return string(u) }

const port = deviceClass + "/mlx5_0/ports/1/"

var (
	card    = files{port + "state": "4: ACTIVE", port + "link_layer": "Ethernet"}
	verbs   = card.with(files{verbsClass + "/uverbs0/ibdev": "mlx5_0"})
	working = verbs.with(files{"/dev/infiniband/uverbs0": ""})
	oneOf2  = working.with(files{deviceClass + "/mlx5_1/node_type": "", verbsClass + "/uverbs1/ibdev": "mlx5_1"})
)

func TestExplainNamesTheCauseAndTheRemedy(t *testing.T) {
	for _, c := range []struct {
		files         files
		err           error
		cause, remedy string
	}{
		{working, driver.ErrNoLibrary, "has mlx5_0, but libibverbs cannot be loaded", "apt install libibverbs1"},
		{nil, driver.ErrNoLibrary, "no RDMA device either", "apt install libibverbs1"},
		{nil, driver.ErrNoDevice, "has no RDMA device", "rdma link add"},
		{files{"/sys/bus/pci/drivers/mlx5_core/0000:3b:00.0": ""}, driver.ErrNoDevice, "0000:3b:00.0", "modprobe -a mlx5_ib"},
		{card, driver.ErrNoDevice, "ib_uverbs is not loaded", "modprobe ib_uverbs"},
		{verbs, driver.ErrNoDevice, "/dev/infiniband/uverbs0 is missing", "--device /dev/infiniband"},
		{working, driver.ErrNoDevice, "mlx5_0, but libibverbs has no provider", "ibverbs-providers"},
		{oneOf2, driver.ErrNoDevice, "mlx5_0, but libibverbs has no provider", "ibverbs-providers"},
		{oneOf2, errors.New("open mlx5_1"), "uverbs1 is missing", "--device"},
		{oneOf2, unusable("mlx5_1"), "uverbs1 is missing", "--device"},
		{
			working.with(files{port + "state": "1: DOWN", deviceClass + "/mlx5_0/device/net/ens1/dev_port": "0"}),
			errors.Join(unusable("mlx5_0")), "port 1 of mlx5_0 is down", "ip link set ens1 up",
		},
		{
			working.with(files{port + "state": "1: DOWN", port + "link_layer": "InfiniBand", port + "phys_state": "2: Polling"}),
			unusable("mlx5_0"), "Polling", "cable",
		},
		{
			working.with(files{port + "state": "2: INIT", port + "link_layer": "InfiniBand"}),
			unusable("mlx5_0"), "no subnet manager", "opensm",
		},
	} {
		host := c.files.host(t)
		err := host.Explain(c.err)
		var problem *Problem
		require.ErrorAs(t, err, &problem, c.cause)
		require.ErrorIs(t, err, c.err)
		require.Contains(t, problem.Cause, c.cause)
		require.Contains(t, problem.Remedy, c.remedy)
		require.Same(t, err, host.Explain(err), "explained twice")
	}
}

func TestExplainDoesNotGuess(t *testing.T) {
	for _, err := range []error{nil, syscall.EIO, unusable("mlx5_0"), unusable("mlx5_9"), &driver.MemlockError{}} {
		require.Equal(t, err, oneOf2.host(t).Explain(err))
	}
}

func TestAFileModeIsToldFromAControlGroup(t *testing.T) {
	require.Contains(t, accessProblem("a", "/f", syscall.EACCES).Remedy, "chmod a+rw /f")
	require.Contains(t, accessProblem("a", "/f", syscall.EPERM).Remedy, "--device")
}

func TestABuildWithoutCgoIsBlamedOnlyThen(t *testing.T) {
	err := card.host(t).Explain(fmt.Errorf("list: %w", syscall.ENOSYS)) // which matches errors.ErrUnsupported
	if haveCgo {
		require.ErrorContains(t, err, "ib_uverbs is not loaded")
	} else {
		require.ErrorContains(t, err, "CGO_ENABLED=1")
	}
}
