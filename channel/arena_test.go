//go:build linux

package channel

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/noise"
)

// eachNIC runs a test on the real device, or else on one and on two played ones.
func eachNIC(t *testing.T, test func(t *testing.T, config Config)) {
	if realRDMA {
		runOn(t, "rdma", Config{Transport: RDMA}, test)
		return
	}
	runOn(t, "one NIC", onNICs(newNICs(1)), test)
	runOn(t, "rails", onNICs(newNICs(2)), test)
}

// anonymousBytes is how much of the mapping that starts at memory has been copied out of its file.
func anonymousBytes(t *testing.T, memory []byte) int {
	maps, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	found := regexp.MustCompile(`(?ms)^` + strconv.FormatUint(mem.Addr(memory), 16) + `-.*?^Anonymous: +(\d+) kB`).FindSubmatch(maps)
	require.NotNil(t, found)
	kib, err := strconv.Atoi(string(found[1]))
	require.NoError(t, err)
	return kib << 10
}

func mapFile(t *testing.T, size, seed int) []byte {
	content, path := make([]byte, size), filepath.Join(t.TempDir(), "weights")
	noise.Fill(content, seed)
	require.NoError(t, os.WriteFile(path, content, 0o400))
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	memory, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ, unix.MAP_SHARED)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(memory)) })
	return memory
}

func TestAReadOnlyFileIsGrantedAndSentWithoutACopy(t *testing.T) {
	eachWayToGrant(t, func(t *testing.T, config Config) {
		const size = 4 << 20
		file := mapFile(t, size, 1)
		client, server := pair(t, config)
		ctx, weights, local := testContext(t), whole(t, server.ep, file, true), whole(t, client.ep, mapMemory(t, size), false)
		g, remote := grantTo(t, client, server, weights, AllowRead)
		awaiter(t)(client.ReadRemote(ctx, local, remote))
		requirePattern(t, local.Bytes(), 1, size)
		require.NoError(t, g.Revoke())

		sent := async(func() error { return server.Send(ctx, weights.Retain()) })
		expect(t, client, 1, size)
		require.NoError(t, <-sent)
		require.Zero(t, anonymousBytes(t, file))
		require.Zero(t, client.Stats().BytesCopied+server.Stats().BytesCopied)
	})
}

func TestAGrantMayBeLargerThanAMemoryWindow(t *testing.T) {
	test := func(t *testing.T, config Config) {
		size, page := int(driver.MaxWindowSize)*2+4096, 4096
		if realRDMA && os.Getenv("VERBENA_TEST_HUGE") != "1" {
			t.Skip("pins a region of 2 GiB, which not every device can, so it needs VERBENA_TEST_HUGE=1")
		} else if realRDMA {
			size -= int(driver.MaxWindowSize)
		}
		arena := mapMemory(t, size)
		noise.Fill(arena[size-page:], 1)
		client, server := pair(t, config)
		ctx, local := testContext(t), whole(t, client.ep, mapMemory(t, page), false)
		_, remote := grantTo(t, client, server, whole(t, server.ep, arena, false), AllowRead)
		require.Equal(t, size, remote.Len())
		var last BlockList
		last.Add(0, size-page, page)
		finisher(t)(client.ReadBlocks(ctx, local, remote, &last, nil))
		requirePattern(t, local.Bytes(), 1, page)
	}
	eachNativeTransport(t, test)
	eachNIC(t, test)
}

// unpinnablePD refuses to pin some memory for writing, as the kernel does with a shared mapping of a file on disk.
type unpinnablePD struct {
	driver.PD
	memory []byte
}

func (pd unpinnablePD) Register(memory []byte, access driver.Access) (driver.MR, error) {
	if mem.Addr(memory)-mem.Addr(pd.memory) < uint64(len(pd.memory)) && access&(driver.AccessLocalWrite|driver.AccessWindowBind) != 0 {
		return nil, syscall.EFAULT
	}
	return pd.PD.Register(memory, access)
}

func TestMemoryThatCannotBePinnedForWritingWorksAfterADial(t *testing.T) {
	eachNIC(t, func(t *testing.T, config Config) {
		const size = 1 << 20
		file, peersConfig := mapMemory(t, size), config
		hooks.Of(&config).WrapPD = func(pd driver.PD) driver.PD { return unpinnablePD{pd, file} }
		client, server := connect(t, open(t, config), listen(t, open(t, peersConfig)))
		ctx, await := testContext(t), awaiter(t)
		local, there := whole(t, client.ep, file, false), whole(t, server.ep, mapMemory(t, size), false)
		_, remote := grantTo(t, client, server, there, AllowRead|AllowWrite)

		noise.Fill(there.Bytes(), 1)
		await(client.ReadRemote(ctx, local, remote))
		requirePattern(t, file, 1, size)
		noise.Fill(file, 2)
		await(client.WriteRemote(ctx, local, remote))
		requirePattern(t, there.Bytes(), 2, size)
		noise.Fill(there.Bytes(), 3)
		var halves BlockList
		halves.AddPages(size/2, Pages{Indices: []int{1, 0}}, Pages{Indices: []int{1, 0}})
		finisher(t)(client.ReadBlocks(ctx, local, remote, &halves, nil))

		sent := async(func() error { return client.Send(ctx, local.Retain()) })
		expect(t, server, 3, size)
		require.NoError(t, <-sent)
		sent = sendAsync(ctx, t, server, 4, size)
		m, err := client.RecvInto(ctx, local.Retain())
		require.NoError(t, errors.Join(err, <-sent))
		m.Release()

		_, remote = grantTo(t, server, client, local, AllowRead)
		await(server.ReadRemote(ctx, there, remote))
		requirePattern(t, there.Bytes(), 4, size)
		_, err = client.Grant(ctx, local, AllowWrite)
		require.ErrorContains(t, err, "will not pin this memory for writing")
	})
}

func TestMemoryThatCannotBePinnedForWritingIsGrantedIfItWasRegisteredFirst(t *testing.T) {
	eachNIC(t, func(t *testing.T, config Config) {
		file, peersConfig := mapMemory(t, 4096), config
		hooks.Of(&config).WrapPD = func(pd driver.PD) driver.PD { return unpinnablePD{pd, file} }
		ep := open(t, config)
		local, ln := whole(t, ep, file, false), listen(t, open(t, peersConfig))
		for range 2 { // they start on different NICs
			client, server := connect(t, ep, ln)
			_, remote := grantTo(t, server, client, local, AllowRead)
			require.Equal(t, 4096, remote.Len())
		}
	})
}

func TestAnArenaThatManyPeersShareIsLockedOnceOrCounted(t *testing.T) {
	const size, clients = 8 << 20, 4
	config := Config{Transport: RDMA}
	if !realRDMA {
		config = onNICs(newNICs(1))
		hooks.Of(&config).RDMA.(soft.Host)[0].Describe(func(m *soft.Model) { m.Attr.Capabilities &^= driver.CapWindowBounds })
	}
	ep, from := open(t, config), open(t, config)
	ln, arena := listen(t, ep), whole(t, ep, mapMemory(t, size), false)
	part := arena.Slice(0, size/2)
	defer part.Release()
	for range clients {
		client, server := connect(t, from, ln)
		grantTo(t, client, server, arena, AllowRead) // the first also registers the arena
		before := ep.Stats().RegisteredBytes
		grantTo(t, client, server, arena, AllowRead|AllowWrite)
		if !usesWindows(ep) {
			require.EqualValues(t, size, ep.Stats().RegisteredBytes-before, "each grant is a region of its own, and is counted")
			return
		}
		require.Equal(t, before, ep.Stats().RegisteredBytes, "a grant of a whole region shares its registration")
		grantTo(t, client, server, part, AllowRead)
		if own := ep.Stats().RegisteredBytes - before; !realRDMA || own != 0 { // a NIC that checks a window's bounds shares that too
			require.EqualValues(t, size/2, own)
		}
	}
	require.Less(t, ep.Stats().RegisteredBytes, int64(2*size+clients*size/2))
}
