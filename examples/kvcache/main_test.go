//go:build linux

//verbena:rdma

package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func onEveryTransport(t *testing.T, test func(*testing.T, channel.Transport)) {
	for _, transport := range verbenatest.Transports() {
		t.Run(string(transport), func(t *testing.T) {
			t.Setenv("VERBENA_TRANSPORT", string(transport))
			test(t, transport)
		})
	}
}

func TestPagesComeBackAndTheWeightsAreRead(t *testing.T) {
	weights, path := make([]byte, 1<<20+1), filepath.Join(t.TempDir(), "weights")
	rand.Read(weights)
	require.NoError(t, os.WriteFile(path, weights, 0o400))
	onEveryTransport(t, func(t *testing.T, transport channel.Transport) {
		var out strings.Builder
		require.NoError(t, run(t.Context(), "", "", path, &out))
		require.Equal(t, fmt.Sprintf("pages came back equal over %s: true\nweights: %d bytes, SHA-256 %x\n",
			transport, len(weights), sha256.Sum256(weights)), out.String())
	})
}

func TestARefusedRequestChangesNothing(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, _ channel.Transport) {
		ctx, ep := t.Context(), verbenatest.Open(t, nil)
		ln, err := ep.Listen("127.0.0.1:0")
		require.NoError(t, err)
		served := make(chan error)
		go func() { served <- serve(ctx, ep, ln, []byte("weights")) }()
		t.Cleanup(func() { assert.ErrorIs(t, <-served, context.Canceled) })
		c, err := ep.Dial(ctx, ln.Addr().String())
		require.NoError(t, err)
		defer c.Close()
		cache, err := whole(ep.Register(make([]byte, 2*pageSize)))
		require.NoError(t, err)
		defer cache.Release()
		_, err = swapGrants(ctx, c, cache, channel.AllowRead|channel.AllowWrite)
		require.NoError(t, err)
		first, second := cache.Bytes()[:pageSize], cache.Bytes()[pageSize:]
		rand.Read(first)
		require.NoError(t, call(ctx, c, request{Put: true, Keys: []string{"a"}, Pages: []int{0}}))

		for want, r := range map[string]request{
			`no page is named "b"`:      {Keys: []string{"a", "b"}, Pages: []int{1, 0}},
			"outside the remote range":  {Put: true, Keys: []string{"a", "b"}, Pages: []int{1, 2}},
			"a page at one end only":    {Put: true, Keys: []string{"a", "b"}, Pages: []int{1}},
			"outside the local buffer ": {Put: true, Keys: make([]string, storePages), Pages: make([]int, storePages)},
		} {
			require.ErrorContains(t, call(ctx, c, r), want)
		}
		require.True(t, bytes.Equal(make([]byte, pageSize), second))
		require.NoError(t, call(ctx, c, request{Keys: []string{"a"}, Pages: []int{1}}))
		require.True(t, bytes.Equal(first, second))
	})
}
