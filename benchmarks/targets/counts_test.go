//go:build linux

package main

import (
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/benchmarks/targets/lockstep/plan"
)

const profile = `events: Ir Ge sysCount sysTime
summary: 9999 99 99 9

ob=/bin/program
fl=send.go
fn=channel.Send
10 100 2
cob=/lib/model.so
cfn=post_send
calls=1 5
11 5000 50 5
12 20 1 1 7
fn=runtime.nanotime1.abi0
1 30 0 3
fn=main.uncountedPoll.abi0
1 700 0 70

ob=/lib/model.so
fn=post_send
5 400 4
fn=clock_gettime
1 10 0 9
fn=read
1 5 0 2

totals: 9999 99 99 9
`

func TestAProfileIsSplitBetweenTheProgramAndTheModel(t *testing.T) {
	got, err := readProfile(profile, "/bin/program")
	require.NoError(t, err)
	require.Equal(t, tally{instructions: 150, locked: 3, outside: 415, syscalls: 3, clockReads: 3}, got)
	_, err = readProfile(profile, "/bin/other")
	require.Error(t, err)
	_, err = readProfile("events: Ir\nob=/bin/program\n1 2\n", "/bin/program")
	require.Error(t, err)
}

func TestTheMarkerIsFoundAcrossPagesAndSharedMemoryCountsOnce(t *testing.T) {
	page := os.Getpagesize()
	fd, err := unix.MemfdCreate("marked", 0)
	require.NoError(t, err)
	defer unix.Close(fd)
	require.NoError(t, unix.Ftruncate(fd, int64(2*page)))
	var addresses []uintptr
	for range 2 {
		memory, err := unix.Mmap(fd, 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, unix.Munmap(memory)) })
		plan.WriteMarker(memory[page-10:])
		addresses = append(addresses, uintptr(unsafe.Pointer(&memory[page-10])))
	}
	found, err := findMarker(os.Getpid())
	require.NoError(t, err)
	require.EqualValues(t, page-10, found[addresses[0]].offset)
	require.Equal(t, found[addresses[0]], found[addresses[1]])
}

func TestCopiesAreSharedOutBetweenTheEnds(t *testing.T) {
	ring := spot{file: "ring"}
	for name, c := range map[string]struct {
		sender, receiver     map[uintptr]spot
		bySender, byReceiver int
	}{
		"lent":           {map[uintptr]spot{1: ring}, map[uintptr]spot{7: ring}, 0, 0},
		"through a ring": {map[uintptr]spot{1: {pid: 1}, 2: ring}, map[uintptr]spot{7: ring, 8: {pid: 2}}, 1, 1},
	} {
		bySender, byReceiver, arrived := countCopies(1, c.sender, c.receiver)
		require.True(t, arrived, name)
		require.Equal(t, [2]int{c.bySender, c.byReceiver}, [2]int{bySender, byReceiver}, name)
	}
}
