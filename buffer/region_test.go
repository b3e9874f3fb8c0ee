//go:build linux

package buffer_test

import (
	"errors"
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
)

func TestAPeerReachesAMappedFileUntilItsRegionCloses(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		fd, err := unix.MemfdCreate("region", unix.MFD_CLOEXEC)
		require.NoError(t, err)
		file := os.NewFile(uintptr(fd), "region")
		defer file.Close()
		require.NoError(t, file.Truncate(8192))
		register := func(protection int, use buffer.Use) *buffer.Region {
			mapped, err := unix.Mmap(fd, 0, 8192, protection, unix.MAP_SHARED)
			require.NoError(t, err)
			region, err := buffer.Register(h.Device, mapped, use)
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, errors.Join(region.Close(), unix.Munmap(mapped))) })
			return region
		}
		writable := register(unix.PROT_READ|unix.PROT_WRITE, buffer.RemoteWrite)
		readable := register(unix.PROT_READ, buffer.ReadOnly|buffer.RemoteRead)
		a, _ := h.Pair(nil)

		remote, fromFile, read := writable.Remote().Slice(5000, 5005), make([]byte, 5), h.Empty(5)
		h.Do(a.WriteInline([]byte("hello"), remote))
		h.Do(a.Read(read, readable.Remote().Slice(5000, 5005)))
		_, err = file.ReadAt(fromFile, 5000)
		require.NoError(t, err)
		assert.Equal(t, []string{"hello", "hello"}, []string{string(fromFile), string(read.Bytes())})

		require.NoError(t, writable.Close())
		require.ErrorIs(t, writable.Remote().Err(), net.ErrClosed)
		assert.Equal(t, cq.RemoteAccess, h.Failure(h.Posted(a.WriteInline([]byte("later"), remote))).Status)
	})
}

func TestARegionIsBusyWhileARequestHoldsIt(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		region, err := buffer.Register(h.Device, make([]byte, 1000), buffer.Local)
		require.NoError(t, err)
		require.ErrorContains(t, region.Remote().Err(), "not registered for a remote use")
		_, err = region.Buffer(900, 101)
		require.ErrorContains(t, err, "outside the region of 1000 bytes")
		part, err := region.Buffer(100, 100)
		require.NoError(t, err)
		a, b := h.Pair(nil)
		h.Posted(a.Recv(part)).Discard()
		part.Release()

		for offset, want := range map[int]bool{0: false, 1: true, 199: true, 200: false} {
			busy, err := region.Busy(offset, 100)
			require.NoError(t, err)
			assert.Equal(t, want, busy, offset)
		}
		require.ErrorIs(t, region.Close(), syscall.EBUSY)
		h.Do(b.SendInline([]byte("hello")))
		require.NoError(t, region.Wait(h.Ctx, 0, 1000))
		assert.Equal(t, "hello", string(region.Bytes()[100:105]))
		require.NoError(t, region.Close())
		_, err = region.Buffer(0, 1)
		require.ErrorIs(t, err, net.ErrClosed)
	})
}

func TestRegisterNamesWhatItRefuses(t *testing.T) {
	h := verbstest.Faulty(t, func(m *soft.Model) {
		m.Attr.MaxMRSize = 100
		m.Attr.Capabilities &^= driver.CapAtomics
	})
	for want, c := range map[string]struct {
		size int
		use  buffer.Use
	}{
		"empty":                           {0, buffer.Local},
		"above the limit of 100":          {101, buffer.Local},
		"0x100 is unknown":                {1, 1 << 8},
		"is RemoteWrite|ReadOnly, but Re": {1, buffer.ReadOnly | buffer.RemoteWrite},
		"a flush needs the order":         {8, buffer.RemoteFlush | buffer.RelaxedOrdering},
		"Persistent|RelaxedOrdering, but": {8, buffer.Persistent | buffer.RelaxedOrdering},
		"has no atomics":                  {8, buffer.RemoteAtomic},
	} {
		_, err := buffer.Register(h.Device, make([]byte, c.size), c.use)
		assert.ErrorContains(t, err, want)
	}
	h.Faults.FailNth(soft.CallRegister, 1, syscall.EFAULT)
	_, err := buffer.Register(h.Device, make([]byte, 8), buffer.Local)
	assert.ErrorContains(t, err, "must be on tmpfs")
}
