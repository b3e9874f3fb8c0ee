//go:build linux

//verbena:rdma TestPair|TestStreamPair

package verbenatest_test

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/channel"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A recorder stands in for a test, so that failing is a result.
type recorder struct {
	testing.TB
	cleanups []func()
	log      strings.Builder
	failed   bool
}

// record runs test and its clean-ups.
func record(test func(t testing.TB)) *recorder {
	r := new(recorder)
	var running sync.WaitGroup
	running.Go(func() { test(r) })
	running.Wait()
	for _, cleanup := range slices.Backward(r.cleanups) {
		cleanup()
	}
	return r
}

func (r *recorder) Helper()                  {}
func (r *recorder) Context() context.Context { return context.Background() }
func (r *recorder) Cleanup(cleanup func())   { r.cleanups = append(r.cleanups, cleanup) }
func (r *recorder) Failed() bool             { return r.failed }

func (r *recorder) Logf(format string, args ...any) { fmt.Fprintf(&r.log, format+"\n", args...) }

func (r *recorder) Errorf(format string, args ...any) {
	r.failed = true
	r.Logf(format, args...)
}

func (r *recorder) Fatalf(format string, args ...any) {
	r.Errorf(format, args...)
	runtime.Goexit()
}

func deliver(t *testing.T, from, to *channel.Conn, text string) {
	t.Helper()
	require.NoError(t, from.SendBytes(t.Context(), []byte(text)))
	expect(t, to, text)
}

func expect(t *testing.T, c *channel.Conn, text string) {
	t.Helper()
	m, err := c.Recv(t.Context())
	require.NoError(t, err)
	defer m.Release()
	require.True(t, text == string(m.Bytes()), "wrong bytes")
}
