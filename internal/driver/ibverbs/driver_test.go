//go:build linux && cgo

package ibverbs

import (
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func TestAMissingOrWrongLibraryIsNamed(t *testing.T) {
	for library, text := range map[string]string{
		"libverbena-absent.so.1": "libverbena-absent.so.1",
		"libc.so.6":              "lacks ibv_get_device_list",
	} {
		_, listErr := Driver{Library: library}.List()
		_, openErr := Driver{Library: library}.Open("rxe0")
		for _, err := range []error{listErr, openErr} {
			require.ErrorIs(t, err, driver.ErrNoLibrary)
			require.ErrorContains(t, err, text)
			require.ErrorContains(t, err, "install rdma-core")
		}
	}
}

func TestListFollowsTheKernel(t *testing.T) {
	names, err := Driver{}.List()
	if Version() == "" {
		require.ErrorIs(t, err, driver.ErrNoLibrary)
		return
	}
	require.NoError(t, err)
	for _, name := range names {
		require.DirExists(t, "/sys/class/infiniband/"+name+"/")
	}
	_, err = Driver{}.Open("absent0")
	require.ErrorIs(t, err, driver.ErrNoDevice)
	require.ErrorContains(t, err, strings.Join(names, ", "))
}

func TestCapabilitiesNeedBothLibraryAndKernel(t *testing.T) {
	dev := openFirst(t)
	defer func() { require.NoError(t, dev.Close()) }()
	parts := strings.Split(Version(), ".") // libibverbs.so.1.ABI.RELEASE.PATCH
	require.Len(t, parts, 6)
	release, err := strconv.Atoi(parts[4])
	require.NoError(t, err)
	if root := os.Getenv("VERBENA_TEST_RDMA_CORE"); root != "" {
		require.FileExists(t, root+"/lib/"+Version())
	}
	has, soft := dev.Attr().Capabilities.Has, dev.Attr().Provider == "rxe"
	require.Equal(t, release, dev.(*device).lib.release.Major)
	require.NotEmpty(t, providerName(fileOf(dev.(*device).ops.poll_cq), 0), "the provider's file names it")
	require.Equal(t, has(driver.CapWindows) && !soft, has(driver.CapWindowBounds))
	if soft {
		require.True(t, has(driver.CapAtomics|driver.CapWindows|driver.CapExtendedQP|driver.CapMulticast))
		require.Equal(t, release >= 44 && !kernelBefore(t, 6, 2), has(driver.CapAtomicWrite))
		require.Equal(t, release >= 45 && !kernelBefore(t, 6, 2), has(driver.CapFlushVisibility))
	}
}

// must takes an object and its error, and closes the object when the test ends.
func must[T interface{ Close() error }](object T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, object.Close()) })
		return object
	}
}

// loopback connects a queue pair to itself. The caller closes it.
func loopback(t *testing.T, dev driver.Device, pd driver.PD, cq driver.CQ, extended bool) driver.QP {
	q, err := pd.CreateQP(driver.QPConfig{
		Type: driver.RC, SendCQ: cq, RecvCQ: cq, Extended: extended,
		Caps: driver.QPCaps{SendDepth: 32, RecvDepth: 32, SendSGE: 1, RecvSGE: 1, Inline: 16},
	})
	require.NoError(t, err)
	port, err := dev.Port(1)
	require.NoError(t, err)
	gid := routableGID(t, dev)
	attr := driver.QPAttr{
		Port: 1, MTU: port.MTU, DestQP: q.Num(), Timeout: 18, Retries: 6, RNRRetries: 7, MinRNRTimer: 12,
		Path: driver.Address{Port: 1, LID: port.LID, Global: true, GID: gid.GID, SourceIndex: gid.Index, HopLimit: 64},
	}
	for state := driver.StateInit; state <= driver.StateRTS; state++ {
		require.NoError(t, driver.Advance(q, driver.RC, state, attr))
	}
	return q
}

func TestABatchCrossesIntoCOnceAndAllocatesNothing(t *testing.T) {
	const batch = 8
	dev := must(openFirst(t), nil)(t)
	counter := dev.(driver.CallCounter)
	pd, channel := must(dev.AllocPD())(t), must(dev.CreateCompChannel())(t)
	cq := must(dev.CreateCQ(driver.CQConfig{Entries: 64, Channel: channel}))(t)
	memory := make([]byte, 4096)
	region := must(pd.Register(memory, driver.AccessLocalWrite))(t)
	sges := []driver.SGE{{Addr: uint64(uintptr(unsafe.Pointer(&memory[0]))), Length: 16, LKey: region.LKey()}}
	recvs := slices.Repeat([]driver.RecvWR{{SGEs: sges}}, batch)
	sends := slices.Repeat([]driver.SendWR{
		{Op: driver.OpSend, Flags: driver.Signaled, SGEs: sges},
		{Op: driver.OpSendImm, Flags: driver.Signaled | driver.Inline, Data: []byte("inline")},
	}, batch/2)
	wc, tags := make([]driver.WC, 2*batch), make([]uint32, 4)

	for _, extended := range []bool{false, dev.Attr().Capabilities.Has(driver.CapExtendedQP)} {
		q, want, deadline := loopback(t, dev, pd, cq, extended), counter.Calls(), time.Now().Add(time.Minute)
		call := func(n int, err error) int {
			if want++; err != nil || time.Now().After(deadline) {
				t.Fatal("failed or too late:", err)
			}
			return n
		}
		allocs := testing.AllocsPerRun(20, func() {
			call(0, cq.Arm(false))
			call(q.PostRecv(recvs))
			call(q.PostSend(sends))
			for call(channel.Events(tags)) == 0 {
				_ = syscall.Nanosleep(&syscall.Timespec{Nsec: 100_000}, nil)
			}
			cq.Ack(1)
			call(0, nil)
			for got := 0; got < len(wc); {
				n, _, err := cq.Poll(wc[got:])
				got += call(n, err)
			}
		})
		require.Zero(t, allocs)
		require.Zero(t, call(cq.(driver.Spinner).Spin(make([]driver.WC, 1), 100)), "a spin is one crossing too")
		for _, c := range wc {
			require.Equal(t, driver.StatusSuccess, c.Status)
		}
		require.Equal(t, want, counter.Calls())
		require.NoError(t, q.Close())
		require.Equal(t, want, counter.Calls(), "the count outlives the queue pair")
	}
}

func TestClosingAQueueWhileItsEventIsTakenNeverHangs(t *testing.T) {
	dev := must(openFirst(t), nil)(t)
	pd, channel := must(dev.AllocPD())(t), must(dev.CreateCompChannel())(t)
	for range 50 {
		cq, err := dev.CreateCQ(driver.CQConfig{Entries: 4, Channel: channel})
		require.NoError(t, err)
		q := loopback(t, dev, pd, cq, false)
		require.NoError(t, cq.Arm(false))
		_, err = q.PostSend([]driver.SendWR{{Op: driver.OpWrite, Flags: driver.Signaled}})
		require.NoError(t, err)
		for n := 0; n == 0; {
			n, err = unix.Poll([]unix.PollFd{{Fd: int32(channel.FD()), Events: unix.POLLIN}}, 60_000)
			require.True(t, n > 0 || err != nil, "no event")
			n = max(n, 0)
		}
		require.NoError(t, q.Close())
		closed := make(chan error)
		go func() { closed <- cq.Close() }()
		taken, err := channel.Events(make([]uint32, 2))
		require.NoError(t, err)
		if err := <-closed; taken == 0 {
			require.NoError(t, err)
		} else {
			require.ErrorIs(t, err, syscall.EBUSY)
			cq.Ack(taken + 1) // one too many must do no harm
			require.NoError(t, cq.Close())
		}
	}
}

func TestTheMemlockLimitIsNamed(t *testing.T) {
	const limit, child = 1 << 20, "VERBENA_TEST_MEMLOCK_CHILD"
	needRDMA(t)
	if os.Getenv(child) == "" {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v")
		cmd.Env = append(os.Environ(), child+"=1")
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
		require.Contains(t, string(output), "--- PASS")
		return
	}
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}))
	if os.Geteuid() == 0 { // root is exempt from the limit
		require.NoError(t, syscall.Setuid(65534))
	}
	dev := must(openFirst(t), nil)(t)
	pd := must(dev.AllocPD())(t)
	memory := make([]byte, limit)
	must(pd.Register(memory[:limit/2], 0))(t)
	_, err := pd.Register(memory[:limit*3/4], 0)
	var memlock *driver.MemlockError
	require.ErrorAs(t, err, &memlock)
	require.Equal(t, driver.MemlockError{Limit: limit, Wanted: limit * 3 / 4}, *memlock)

	// Soft-RoCE does not charge for queues, so their diagnosis is checked apart from a device.
	require.ErrorAs(t, blameMemlock(syscall.ENOMEM, queueBytes(8192, 0)), &memlock)
	require.Equal(t, syscall.ENOMEM, blameMemlock(syscall.ENOMEM, queueBytes(16, 0)))
	require.Equal(t, syscall.EINVAL, blameMemlock(syscall.EINVAL, limit))
}
