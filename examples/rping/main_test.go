//verbena:rdma

package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/track"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestBadFlagsAreNamed(t *testing.T) {
	for args, text := range map[string]string{
		"":             "either -s or -c",
		"-s -c":        "either -s or -c",
		"-c":           "address in -a",
		"-s -S 22":     "from 23 to 65535",
		"-s -S 65536":  "from 23 to 65535",
		"-s -C -1":     "cannot be negative",
		"-c 127.0.0.1": "unexpected argument",
	} {
		require.ErrorContains(t, run(t.Context(), strings.Fields(args), io.Discard), text, args)
	}
}

func TestTheTextIsThatOfTheStockProgram(t *testing.T) {
	data := make([]byte, 64)
	fill(data, 0)
	require.Equal(t, "rdma-ping-0: ABCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_`abcdefghijklmnopqr\x00", string(data))
	fill(data[:minSize], 56)
	require.Equal(t, "rdma-ping-56: yzABCDEF\x00", string(data[:minSize]))
}

// A program is our rping or the stock one.
type program func(ctx context.Context, args []string, stdout io.Writer) error

func stock(ctx context.Context, args []string, stdout io.Writer) error {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "rping", args...)
	cmd.Stdout, cmd.Stderr = stdout, &stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%w: %s", err, &stderr)
	}
	return nil
}

// start runs the program, and returns a function that waits for its output.
func (p program) start(ctx context.Context, args ...string) func() (string, error) {
	var stdout bytes.Buffer
	done := make(chan error, 1)
	go func() { done <- p(ctx, args, &stdout) }()
	return func() (string, error) {
		err := <-done
		return stdout.String(), err
	}
}

// A place is a free port on the device.
type place struct {
	t    *testing.T
	ctx  context.Context
	addr netip.AddrPort
}

func newPlace(t *testing.T, ipv4 bool) place {
	if os.Getenv("VERBENA_TEST_RDMA") != "1" {
		t.Skip("needs VERBENA_TEST_RDMA=1")
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	stop := track.Watch()
	t.Cleanup(func() {
		cancel()
		require.Empty(t, stop())
	})
	dev, err := device.Open(&device.Config{NoFallback: true})
	require.NoError(t, err)
	defer dev.Close()
	gids, err := dev.GIDs(1)
	require.NoError(t, err)
	i := slices.IndexFunc(gids, func(e device.GIDEntry) bool {
		return e.GID.Addr().Is4() == ipv4 && e.GID.Addr().IsGlobalUnicast()
	})
	require.GreaterOrEqual(t, i, 0, "the device needs a routable address of each IP version")
	m, err := cm.Open(nil)
	require.NoError(t, err)
	defer m.Close()
	l, err := m.Listen(ctx, netip.AddrPortFrom(gids[i].GID.Addr(), 0).String())
	require.NoError(t, err)
	return place{t, ctx, l.Addr()}
}

func (p place) args(flags string) []string {
	return strings.Fields(fmt.Sprintf("-a %v -p %d %s", p.addr.Addr(), p.addr.Port(), flags))
}

// serve starts a server, and waits until the kernel lists it.
func (p place) serve(ctx context.Context, server program, flags string) func() (string, error) {
	wait := server.start(ctx, p.args("-s "+flags)...)
	for {
		ids, err := exec.CommandContext(p.ctx, "rdma", "resource", "show", "cm_id", "state", "LISTEN").Output()
		require.NoError(p.t, err)
		if bytes.Contains(ids, fmt.Appendf(nil, ":%d ", p.addr.Port())) {
			return wait
		}
	}
}

func transcript(prefix string, size, count int) string {
	var lines strings.Builder
	for n := range count {
		data := make([]byte, size)
		fill(data, n)
		fmt.Fprintf(&lines, "%sping data: %s\n", prefix, text(data))
	}
	return lines.String()
}

func TestEveryPingComesBack(t *testing.T) {
	for name, pair := range map[string]struct{ client, server program }{
		"stock server": {run, stock}, "stock client": {stock, run}, "ours alone": {run, run},
	} {
		for _, c := range []struct {
			ipv4        bool
			size, count int
		}{{true, 64, 70}, {false, minSize, 3}, {true, maxSize, 3}} {
			t.Run(fmt.Sprintf("%s/%+v", name, c), func(t *testing.T) {
				p := newPlace(t, c.ipv4)
				flags := fmt.Sprintf("-v -V -S %d -C %d", c.size, c.count)
				served := p.serve(p.ctx, pair.server, flags)
				output, err := pair.client.start(p.ctx, p.args("-c "+flags)...)()
				require.NoError(t, err)
				require.Equal(t, transcript("", c.size, c.count), output)
				output, err = served()
				require.NoError(t, err)
				require.Equal(t, transcript("server ", c.size, c.count), output)
			})
		}
	}
}

func TestAPersistentServerOutlivesABadClient(t *testing.T) {
	const clients, count = 3, 5
	p := newPlace(t, true)
	ctx, stop := context.WithCancel(p.ctx)
	defer stop()
	served := p.serve(ctx, run, "-P -v")
	require.ErrorIs(t, run(p.ctx, p.args("-c -C 1 -S 65"), io.Discard), cm.ErrDisconnected)
	var waits []func() (string, error)
	for range clients {
		waits = append(waits, program(stock).start(p.ctx, p.args(fmt.Sprint("-c -v -V -C ", count))...))
	}
	for _, wait := range waits {
		output, err := wait()
		require.NoError(t, err)
		require.Equal(t, transcript("", 64, count), output)
	}
	stop()
	output, err := served()
	require.ErrorIs(t, err, context.Canceled)
	require.Equal(t, clients*count, strings.Count(output, "\n"))
}

func TestAClientWithNoServerIsRefused(t *testing.T) {
	p := newPlace(t, true)
	require.ErrorIs(t, run(p.ctx, p.args("-c"), io.Discard), syscall.ECONNREFUSED)
}
