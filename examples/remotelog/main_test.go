//go:build linux

//verbena:rdma
//verbena:rdma:core65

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
		file, err := os.CreateTemp("/dev/shm", "remotelog") // a device cannot pin a file on disk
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

// flushedRecords is how many records a writer finishes before the one that it is killed in.
const flushedRecords = 3

// line is the nth record of a writer. The last is long, so that a kill can land inside it.
func line(writer, n int) string {
	return strings.Repeat(fmt.Sprintf("%d.%d;", writer, n), []int{1, 3000, 40, 250000}[n])
}

// killWriter kills a writer once the first bytes of its last record are in the file, or for an odd
// writer as soon as it has been given that record.
func killWriter(t *testing.T, o *options, path string, writer int) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, os.Args[0], "-d", o.device, "-addr", o.address, fmt.Sprint("-emulate=", o.emulate), "append")
	cmd.Env = append(os.Environ(), asProgram+"=1")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())

	var tail int64
	for n := range flushedRecords + 1 {
		_, err := fmt.Fprintln(stdin, line(writer, n))
		if err == nil && n < flushedRecords {
			_, err = fmt.Fscanln(stdout, &tail)
		}
		require.NoError(t, err)
	}
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	want, start := line(writer, flushedRecords)[:4], make([]byte, 4)
	for writer%2 == 0 && string(start) != want {
		_, err := file.ReadAt(start, tailSize+tail+lengthSize)
		require.NoError(t, errors.Join(err, ctx.Err()))
	}
	require.NoError(t, cmd.Process.Kill())
	require.ErrorContains(t, cmd.Wait(), "killed", stderr.String())

	native := !o.emulate && (o.device == device.Soft || os.Getenv("VERBENA_TEST_RDMA_CORE") != "")
	if native || o.emulate {
		assert.Contains(t, stderr.String(), fmt.Sprintf("Visibility:%v", native))
		assert.Contains(t, stderr.String(), fmt.Sprintf("AtomicWrite:%v", native))
	}
}

func TestKilledWritersLeaveOnlyWholeRecords(t *testing.T) {
	for name, o := range map[string]*options{"default": {}, "emulated": {emulate: true, pmem: true}} {
		t.Run(name, func(t *testing.T) {
			o.size = 15 << 19
			path := startServer(t, o)
			const writers = 7
			for writer := range writers {
				killWriter(t, o, path, writer)
			}
			require.NoError(t, appendLines(t.Context(), o, strings.NewReader("last\n"), io.Discard))

			records, err := readLog(path)
			require.NoError(t, err)
			for writer := range writers {
				n := 0
				for ; len(records) > 0 && n <= flushedRecords && string(records[0]) == line(writer, n); n++ {
					records = records[1:]
				}
				require.GreaterOrEqual(t, n, flushedRecords, "whole records of writer %d", writer)
			}
			require.Equal(t, 1, len(records), "records after those of the killed writers")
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
