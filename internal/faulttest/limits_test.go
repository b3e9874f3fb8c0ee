//go:build linux

package faulttest

import (
	"slices"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/hooks"
	pages "github.com/verbena-rdma/verbena/internal/page"
)

func TestUnequalPeersSettleOnTheLowerLimits(t *testing.T) {
	each(t, []medium{simulatedCard}, func(t *testing.T, m medium) {
		big := m.open(t, setup{})
		small := m.open(t, setup{Config: channel.Config{Window: 1024}, model: func(model *soft.Model) {
			model.MTU = 1024
			model.Attr.MaxQPDepth, model.Attr.MaxSRQDepth, model.Attr.MaxReadsIn = 8, 4, 1
		}})
		for _, ends := range [][2]*node{{big, small}, {small, big}} {
			client, server := connect(t, ends[0], ends[1])
			require.Equal(t, 1024, client.Choice().MTU)
			require.Equal(t, 1024, server.Choice().MTU)
			once(1, 1024, 1025, 1<<20).exchange(t, client, server)
		}
	})
}

func TestALowMemlockLimitWorksOrIsNamed(t *testing.T) {
	for limit, mustWork := range map[int64]bool{0: false, 64 << 10: false, 512 << 10: false, 1 << 20: false, 2 << 20: false, 8 << 20: true} {
		t.Run(strconv.Itoa(int(limit)), func(t *testing.T) {
			checkLeaks(t)
			config, faults := simulatedCard.configure(setup{})
			faults.LimitMemlock(limit)
			defer assertUnused(t, faults)
			peer := simulatedCard.open(t, setup{})

			ep, err := channel.Open(config)
			var client *channel.Conn
			if err == nil {
				defer ep.Close()
				client, err = ep.Dial(bounded(t), peer.address())
			}
			if err == nil || mustWork {
				require.NoError(t, err)
				once(append(everyPath, 3<<20)...).exchange(t, client, accept(t, peer, client))
				return
			}
			requireMemlockError(t, err, limit)
		})
	}
}

func TestRDMAIsUsedAgainOnceMemoryCanBeLocked(t *testing.T) {
	for name, short := range map[string]int{"dialer": 0, "listener": 1} {
		t.Run(name, func(t *testing.T) {
			checkLeaks(t)
			// The device is set up for the first connection, so the refusal leaves none in working order.
			lazy := setup{Config: channel.Config{Transport: channel.Auto}}
			nodes := [2]*node{simulatedCard.open(t, lazy), simulatedCard.open(t, lazy)}
			var conns [2]*channel.Conn

			nodes[short].faults.LimitMemlock(64 << 10)
			conns[0], conns[1] = connect(t, nodes[0], nodes[1])
			requireMemlockError(t, whyNot(t, conns[short], channel.RDMA), 64<<10)

			nodes[short].faults.LimitMemlock(-1)
			client, server := connect(t, nodes[0], nodes[1])
			require.Equal(t, channel.RDMA, client.Transport(), "%v", client.Choice())
			requireWorking(t, client, server)
		})
	}
}

func requireMemlockError(t *testing.T, err error, limit int64) {
	t.Helper()
	var refusal *device.MemlockError
	require.ErrorAs(t, err, &refusal)
	require.EqualValues(t, limit, refusal.Limit)
	require.Positive(t, refusal.Wanted)
	require.ErrorContains(t, err, "ulimit -l")
}

// A brokenDriver is libibverbs on a host that is not set up.
type brokenDriver struct {
	names            []string
	listErr, openErr error
}

func (d brokenDriver) List() ([]string, error)            { return d.names, d.listErr }
func (d brokenDriver) Open(string) (driver.Device, error) { return nil, d.openErr }

func TestAHostWithoutWorkingRDMAFallsBackAndSaysWhy(t *testing.T) {
	for name, host := range map[string]struct {
		driver brokenDriver
		cause  error
	}{
		"no library":      {brokenDriver{listErr: driver.ErrNoLibrary}, device.ErrNoLibrary},
		"no device":       {brokenDriver{}, device.ErrNoDevice},
		"unusable device": {brokenDriver{names: []string{"mlx5_0"}, openErr: syscall.EACCES}, syscall.EACCES},
	} {
		t.Run(name, func(t *testing.T) {
			checkLeaks(t)
			config := new(channel.Config)
			*hooks.Of(config) = hooks.Set{RDMA: host.driver, Host: "container"}
			peer := simulatedCard.open(t, setup{Config: channel.Config{Transport: channel.Auto}})
			client, server := connect(t, open(t, config, new(soft.Faults)), peer)
			require.ErrorIs(t, whyNot(t, client, channel.RDMA), host.cause)
			require.ErrorContains(t, whyNot(t, server, channel.RDMA), host.cause.Error())
			requireWorking(t, client, server)

			config.Transport = channel.RDMA
			_, err := channel.Open(config)
			require.ErrorIs(t, err, host.cause)
		})
	}
}

// whyNot says why a connection fell back to TCP.
func whyNot(t *testing.T, c *channel.Conn, better channel.Transport) error {
	t.Helper()
	require.Equal(t, channel.TCP, c.Transport())
	rejections := c.Choice().PassedOver
	i := slices.IndexFunc(rejections, func(r channel.Rejection) bool { return r.Transport == better })
	require.GreaterOrEqual(t, i, 0, "%v", c.Choice())
	return rejections[i].Err
}

func TestDefaultsShrinkToASmallDevice(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		for _, inline := range []int{0, 101} {
			small := setup{model: func(model *soft.Model) {
				attr := &model.Attr
				model.MaxInline, attr.MaxSGE, attr.MaxSRQSGE = inline, 1, 1
				attr.MaxQPDepth, attr.MaxSRQDepth, attr.MaxCQEntries, attr.CompVectors = 4, 4, 16, 1
			}}
			a, b := m.open(t, small), m.open(t, small)
			client, server := connect(t, a, b)
			once(everyPath...).exchange(t, client, server)
			require.Zero(t, a.faults.Counts().PostsRejected+b.faults.Counts().PostsRejected)
		}
	})
}

func TestSharedMemoryThatCannotBeReservedIsAnErrorAndNoSignal(t *testing.T) {
	if !inOwnProcess(t) {
		return
	}
	// The limit on a file's size applies to a memfd, and refuses its pages as a full host would.
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &limit))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 4096, Max: limit.Max}))
	t.Cleanup(func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &limit)) })
	checkLeaks(t)

	config := &channel.Config{Devices: "absent0"}
	a, b := open(t, config, new(soft.Faults)), open(t, config, new(soft.Faults))
	_, err := channel.Dialer{Endpoint: a.Endpoint, Transport: channel.SHM}.Dial(bounded(t), b.address())
	require.ErrorContains(t, err, "bytes of shared memory")
	client, server := connect(t, a, b)
	require.ErrorIs(t, whyNot(t, client, channel.SHM), syscall.EFBIG)
	requireWorking(t, client, server)
}

func TestConnectionsPinLittleAndStopAtTheLimit(t *testing.T) {
	each(t, []medium{simulatedCard}, func(t *testing.T, m medium) {
		perConn := int64(max(16<<10, 2*pages.Size))
		conns := rounds(150, 1000)
		pool := int64(2<<20 + conns*idleReceives()*4<<10)
		a, b := m.open(t, setup{Config: channel.Config{MaxPinned: int(pool)}}), m.open(t, setup{})
		locked := func() int64 { return a.faults.Counts().LockedBytes }
		client, server := connect(t, a, b)
		base := locked()
		for range conns {
			connect(t, a, b)
		}
		allowed := base + pool + int64(conns)*perConn
		require.LessOrEqual(t, locked(), allowed)

		once(rounds(6<<20, 64<<20)).exchange(t, client, server)
		eventually(t, "the message's memory is unpinned", func() bool { return locked() <= allowed })

		a.faults.LimitMemlock(pool)
		_, err := a.Dial(bounded(t), b.address())
		requireMemlockError(t, err, pool)
		once(everyPath...).exchange(t, client, server)
	})
}
