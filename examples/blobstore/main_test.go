//go:build linux

//verbena:rdma

package main

import (
	"context"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/rpc/rpctest"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestMain(m *testing.M) {
	rpctest.StopDefaultPool()
	goleak.VerifyTestMain(m)
}

func start(t *testing.T, config *channel.Config) (client *rpc.Client, address string) {
	verbenatest.CheckLeaks(t)
	ln, err := verbenatest.Open(t, config).Listen("127.0.0.1:0")
	require.NoError(t, err)
	client = rpc.NewClient(verbenatest.Open(t, config), ln.Addr().String())
	ctx, stop := context.WithCancel(t.Context())
	served := make(chan error)
	go func() { served <- serve(ctx, ln) }()
	t.Cleanup(func() {
		stop()
		assert.NoError(t, <-served)
		assert.NoError(t, client.Close())
	})
	return client, ln.Addr().String()
}

// putAndGet replaces the one key each time.
func putAndGet(t *testing.T, client *rpc.Client, size int) (oneSided bool) {
	blob, err := client.Alloc(t.Context(), size)
	require.NoError(t, err)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(blob.Bytes())
	sum := crc32.ChecksumIEEE(blob.Bytes())
	require.NoError(t, put(t.Context(), client, "key", blob))

	blob, oneSided, err = get(t.Context(), client, "key")
	require.NoError(t, err)
	defer blob.Release()
	require.Equal(t, size, blob.Len())
	require.Equal(t, sum, crc32.ChecksumIEEE(blob.Bytes()))
	return oneSided
}

func TestBlobsOfEverySizeComeBack(t *testing.T) {
	sizes := []int{0, 5, 70_000, largeBlob - 1, largeBlob, 2<<20 + 3}
	// Tests on real RDMA may run on an emulated processor.
	if os.Getenv("VERBENA_TEST_LONG") == "1" || os.Getenv("VERBENA_TEST_RDMA") != "1" {
		sizes = append(sizes, 256<<20)
	}
	for _, transport := range verbenatest.Transports() {
		t.Run(string(transport), func(t *testing.T) {
			client, _ := start(t, &channel.Config{Transport: transport})
			_, _, err := get(t.Context(), client, "key")
			require.ErrorIs(t, err, errNotFound)
			for _, size := range sizes {
				assert.Equal(t, size >= largeBlob, putAndGet(t, client, size), "one-sided, at %d bytes", size)
			}
		})
	}
}

func TestALargeBlobIsABodyOnADeviceWithoutWindows(t *testing.T) {
	var faults verbenatest.Faults
	faults.PlayDevice(verbenatest.Limits{NoWindows: true})
	client, _ := start(t, faults.Apply(nil))
	assert.False(t, putAndGet(t, client, largeBlob))
}

func TestTheCommandsCopyAFile(t *testing.T) {
	_, address := start(t, nil)
	from, to := filepath.Join(t.TempDir(), "from"), filepath.Join(t.TempDir(), "to")
	require.NoError(t, os.WriteFile(from, []byte("a blob"), 0o600))
	require.NoError(t, run(t.Context(), "", address, []string{"put", "key", from}))
	require.NoError(t, run(t.Context(), "", address, []string{"get", "key", to}))
	got, err := os.ReadFile(to)
	require.NoError(t, err)
	assert.Equal(t, "a blob", string(got))
	assert.ErrorContains(t, run(t.Context(), "", address, []string{"get"}), "usage")
}
