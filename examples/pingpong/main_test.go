//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/qp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const iters = 40

var kinds = []string{"rc", "uc", "ud", "srq"}

func testContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// A side runs one end, and returns what it printed.
type side func(args ...string) (string, error)

func ourClient(ctx context.Context) side {
	return func(args ...string) (string, error) {
		var out bytes.Buffer
		err := run(ctx, args, &out, nil)
		return out.String(), err
	}
}

func ourServer(ctx context.Context, listener net.Listener) side {
	return func(args ...string) (string, error) {
		var out bytes.Buffer
		err := run(ctx, args, &out, func(string, string) (net.Listener, error) { return listener, nil })
		return out.String(), err
	}
}

func stockTool(ctx context.Context) side {
	return func(args ...string) (string, error) {
		out, err := exec.CommandContext(ctx, "ibv_"+args[0]+"_pingpong", args[1:]...).CombinedOutput()
		return string(out), err
	}
}

func loopback(t *testing.T) (net.Listener, string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	_, port, err := net.SplitHostPort(listener.Addr().String())
	require.NoError(t, err)
	return listener, port
}

type outcome struct {
	out string
	err error
}

func start(s side, args ...string) <-chan outcome {
	result := make(chan outcome, 1)
	go func() {
		out, err := s(args...)
		result <- outcome{out, err}
	}()
	return result
}

var addressLine = regexp.MustCompile(
	`(?m)^  (local address: |remote address:) (LID 0x[0-9a-f]{4}, QPN 0x[0-9a-f]{6}, PSN 0x[0-9a-f]{6})[,:] (GID \S+)$`)

// checkMatch requires that both ends printed the totals, and each other's addresses, and no more.
func checkMatch(t *testing.T, kind string, size int, ends ...outcome) {
	t.Helper()
	pairs := map[bool]int{false: 1, true: 16}[kind == "srq"]
	var local, remote [2][]string
	for i, end := range ends {
		require.NoError(t, end.err, end.out)
		for _, m := range addressLine.FindAllStringSubmatch(end.out, -1) {
			if strings.HasPrefix(m[1], "local") {
				local[i] = append(local[i], m[2]+m[3])
			} else {
				remote[i] = append(remote[i], m[2]+m[3])
			}
		}
		assert.Len(t, local[i], pairs)
		assert.Regexp(t, fmt.Sprintf(`^\n+%d bytes in [\d.]+ seconds = [\d.]+ Mbit/sec\n%d iters in [\d.]+ seconds = [\d.]+ usec/iter\n$`,
			2*size*iters, iters), addressLine.ReplaceAllString(end.out, ""))
	}
	assert.Equal(t, local[0], remote[1])
	assert.Equal(t, local[1], remote[0])
}

// eachMode runs test with the flags of every kind, polling and with events.
func eachMode(t *testing.T, test func(t *testing.T, kind string, size int, args []string)) {
	for _, kind := range kinds {
		for _, mode := range [][]string{nil, {"-e"}} {
			size := map[bool]int{false: 9000, true: 1024}[kind == "ud"]
			t.Run(kind+strings.Join(mode, ""), func(t *testing.T) {
				args := append([]string{kind, "-c", "-n", strconv.Itoa(iters), "--size", strconv.Itoa(size)}, mode...)
				test(t, kind, size, slices.Clip(args))
			})
		}
	}
}

func TestPlaysAgainstItself(t *testing.T) {
	eachMode(t, func(t *testing.T, kind string, size int, args []string) {
		if os.Getenv("VERBENA_TEST_RDMA") != "1" {
			args = slices.Clip(append(args, "-d", device.Soft))
		}
		ctx := testContext(t)
		listener, port := loopback(t)
		server := start(ourServer(ctx, listener), append(args, "-N")...)
		client := start(ourClient(ctx), append(args, "127.0.0.1", "-p", port)...)
		checkMatch(t, kind, size, <-client, <-server)
	})
}

// stockFlags names the device and GID that our end picks by itself.
func stockFlags(t *testing.T) []string {
	if os.Getenv("VERBENA_TEST_RDMA") != "1" {
		t.Skip("needs VERBENA_TEST_RDMA=1")
	}
	dev, err := device.Open(&device.Config{NoFallback: true})
	require.NoError(t, err)
	defer dev.Close()
	q, err := qp.New(dev, &qp.Config{Port: 1})
	require.NoError(t, err)
	table, err := dev.GIDs(1)
	require.NoError(t, err)
	flags := []string{"-d", dev.Info().Name}
	for _, entry := range table {
		if entry.GID == q.Address().GID && entry.Type == device.GIDRoCEv2 {
			flags = append(flags, "-g", strconv.Itoa(entry.Index))
		}
	}
	return flags
}

func TestServesTheStockClients(t *testing.T) {
	flags := stockFlags(t)
	eachMode(t, func(t *testing.T, kind string, size int, args []string) {
		ctx := testContext(t)
		listener, port := loopback(t)
		server := start(ourServer(ctx, listener), args...)
		client := start(stockTool(ctx), slices.Concat(args, flags, []string{"-p", port, "127.0.0.1"})...)
		checkMatch(t, kind, size, <-client, <-server)
	})
}

func TestPlaysAgainstTheStockServers(t *testing.T) {
	flags := stockFlags(t)
	eachMode(t, func(t *testing.T, kind string, size int, args []string) {
		ctx := testContext(t)
		listener, port := loopback(t)
		require.NoError(t, listener.Close())
		server := start(stockTool(ctx), slices.Concat(args, flags, []string{"-p", port})...)
		// The server gives no sign that it listens, and a probe would use up its one connection.
		client := outcome{err: syscall.ECONNREFUSED}
		for errors.Is(client.err, syscall.ECONNREFUSED) && len(server) == 0 {
			client = <-start(ourClient(ctx), append(args, "-p", port, "127.0.0.1")...)
		}
		checkMatch(t, kind, size, client, <-server)
	})
}

func TestCheckNoticesWrongData(t *testing.T) {
	ctx, cancel := context.WithCancel(testContext(t))
	listener, port := loopback(t)
	server := start(ourServer(ctx, listener), "rc", "-d", device.Soft, "-e", "-c", "-s", "200")
	client := start(ourClient(ctx), "rc", "-d", device.Soft, "-e", "-s", "100", "-p", port, "127.0.0.1")
	require.ErrorContains(t, (<-server).err, "received 100 bytes, and expected 200")
	cancel()
	require.Error(t, (<-client).err)
}

func TestRefusesAPeerThatIsNoPingpong(t *testing.T) {
	listener, port := loopback(t)
	server := start(ourServer(testContext(t), listener), "rc", "-d", device.Soft)
	conn, err := net.Dial("tcp", "127.0.0.1:"+port)
	require.NoError(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, strings.Repeat("x", recordSize))
	require.NoError(t, err)
	require.ErrorContains(t, (<-server).err, "is not a pingpong's")
}

func TestNamesAFlagThatCannotBeHonoured(t *testing.T) {
	for args, want := range map[string]string{
		"xrc":           "usage",
		"rc a b":        "usage",
		"rc -s 0":       "-s is 0",
		"rc -m 1000":    "MTU is 1000",
		"rc -g 9":       "no GID at index 9",
		"rc -i 2":       "no port 2",
		"rc -r 1000000": "RecvDepth is 1000000",
		"ud -s 5000":    "-s is 5000, above the limit of 4096",
		"srq -q 9 -r 8": "-r is 8",
	} {
		_, err := ourClient(t.Context())(append(strings.Fields(args), "-d", device.Soft)...)
		assert.ErrorContains(t, err, want, args)
	}
}
