//go:build linux

//verbena:rdma
//verbena:rdma:core65

package main

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/device"
)

const asProgram = "REMOTELOG_TEST_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	goleak.VerifyTestMain(m)
}

// startServer serves a new log until the test ends, and sets o.address.
func startServer(t *testing.T, o *options) (path string) {
	path = filepath.Join(t.TempDir(), "log")
	if o.device = device.Soft; os.Getenv("VERBENA_TEST_RDMA") == "1" {
		names, err := device.List()
		require.NoError(t, err)
		require.NotEmpty(t, names)
		o.device = names[0]
		file, err := os.CreateTemp("/dev/shm", "remotelog") //nolint:usetesting // a device cannot pin a file on disk
		require.NoError(t, err)
		path = file.Name()
		t.Cleanup(func() { assert.NoError(t, os.Remove(path)) })
		require.NoError(t, file.Close())
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	o.address = listener.Addr().String()
	served := make(chan error)
	go func() { served <- serve(t.Context(), o, path, listener) }()
	t.Cleanup(func() { assert.NoError(t, <-served) })
	return path
}

// line is the nth record of a writer. Some are long, so that a kill can land inside them.
func line(writer, n int) string {
	return strings.Repeat(fmt.Sprintf("%d.%d;", writer, n), []int{1, 30000, 40, 12000}[n%4])
}

// killWriter starts a writer with more to do than it will have time for, and returns how many
// records it had been told were flushed.
func killWriter(t *testing.T, o *options, writer int) (flushed int) {
	var input bytes.Buffer
	for n := range 24 {
		fmt.Fprintln(&input, line(writer, n))
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, os.Args[0], "-d", o.device, "-addr", o.address, fmt.Sprint("-emulate=", o.emulate), "append")
	cmd.Env = append(os.Environ(), asProgram+"=1")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdin, err := cmd.StdinPipe() // it stays open, so the writer never ends by itself
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	fed := make(chan struct{})
	go func() {
		defer close(fed)
		_, _ = input.WriteTo(stdin) // the kill may cut it short
	}()

	tails, target := bufio.NewScanner(stdout), 1+rand.IntN(6)
	for tails.Scan() {
		if flushed++; flushed == target {
			require.NoError(t, cmd.Process.Kill())
		}
	}
	require.ErrorContains(t, cmd.Wait(), "killed", stderr.String())
	<-fed
	require.GreaterOrEqual(t, flushed, target)
	native := !o.emulate && (o.device == device.Soft || os.Getenv("VERBENA_TEST_RDMA_CORE") != "")
	if native || o.emulate {
		assert.Contains(t, stderr.String(), fmt.Sprintf("Visibility:%v", native))
		assert.Contains(t, stderr.String(), fmt.Sprintf("AtomicWrite:%v", native))
	}
	return flushed
}

func TestKilledWritersLeaveOnlyWholeRecords(t *testing.T) {
	for name, o := range map[string]*options{"default": {}, "emulated": {emulate: true, pmem: true}} {
		t.Run(name, func(t *testing.T) {
			o.size = 7 << 20
			path := startServer(t, o)
			var flushed []int
			for writer := range 5 {
				flushed = append(flushed, killWriter(t, o, writer))
			}
			require.NoError(t, appendLines(t.Context(), o, strings.NewReader("last\n"), io.Discard))

			records, err := readLog(path)
			require.NoError(t, err)
			for writer, want := range flushed {
				n := 0
				for ; len(records) > 0 && string(records[0]) == line(writer, n); n++ {
					records = records[1:]
				}
				require.Contains(t, []int{want, want + 1}, n, "whole records of writer %d", writer)
			}
			require.Len(t, records, 1)
			assert.Equal(t, "last", string(records[0]))
		})
	}
}

func TestAFullLogRefusesTheRecordAndKeepsTheRest(t *testing.T) {
	o := &options{size: 32}
	path := startServer(t, o)
	var tails bytes.Buffer
	err := appendLines(t.Context(), o, strings.NewReader("one\n\ntwo\nfar too long\n"), &tails)
	require.ErrorContains(t, err, "the log is full")
	assert.Equal(t, "7\n11\n18\n", tails.String())
	records, err := readLog(path)
	require.NoError(t, err)
	assert.Equal(t, [][]byte{[]byte("one"), {}, []byte("two")}, records)
}

func TestReadingReportsAFileThatIsNoLog(t *testing.T) {
	for content, want := range map[string]string{
		"short":                                "read the tail",
		"not a log at all":                     "is no log",
		"\x04\x00\x00\x00\x00\x00\x00\x00torn": "record 0",
	} {
		path := filepath.Join(t.TempDir(), "log")
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		_, err := readLog(path)
		assert.ErrorContains(t, err, want)
	}
}
