//go:build linux

package verbenatest_test

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// eachFaulty includes RDMA, where the soft device plays the NIC.
func eachFaulty(t *testing.T, test func(t *testing.T, faults *verbenatest.Faults, config *channel.Config)) {
	for _, transport := range []channel.Transport{channel.SHM, channel.TCP, channel.RDMA} {
		t.Run(string(transport), func(t *testing.T) {
			verbenatest.CheckLeaks(t)
			faults := new(verbenatest.Faults)
			test(t, faults, faults.Apply(&channel.Config{Transport: transport}))
		})
	}
}

func TestPassingFaultsHoldAMessageBackUntilHealed(t *testing.T) {
	eachFaulty(t, func(t *testing.T, faults *verbenatest.Faults, config *channel.Config) {
		client, server := verbenatest.Pair(t, config)
		for _, inject := range []func(){faults.HoldCompletions, faults.StallLink, func() { faults.DelayCompletions(time.Hour) }} {
			inject()
			require.NoError(t, client.SendBytes(t.Context(), []byte("late")))
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
			_, err := server.Recv(ctx)
			cancel()
			require.ErrorIs(t, err, context.DeadlineExceeded)
			faults.Heal()
			expect(t, server, "late")
		}
	})
}

func TestDeviceFaultsEndConnectionsAndHealingAllowsNewOnes(t *testing.T) {
	eachFaulty(t, func(t *testing.T, faults *verbenatest.Faults, config *channel.Config) {
		faulty, sound := verbenatest.Open(t, config), verbenatest.Open(t, new(verbenatest.Faults).Apply(config))
		for event, inject := range map[device.EventType]func(){
			device.EventPortError: faults.PortDown, device.EventDeviceFatal: faults.RemoveDevice, device.EventQPFatal: faults.BreakConns,
		} {
			client, server := verbenatest.Connect(t, faulty, sound)
			deliver(t, client, server, "before")
			inject()
			_, err := client.Recv(t.Context())
			var cause *device.EventError
			require.ErrorAs(t, err, &cause)
			require.Equal(t, event, cause.Type)
			faults.Heal()
		}
		client, server := verbenatest.Connect(t, faulty, sound)
		deliver(t, client, server, "after")
	})
}

func TestACutLinkTimesOut(t *testing.T) {
	eachFaulty(t, func(t *testing.T, faults *verbenatest.Faults, config *channel.Config) {
		patient := verbenatest.Open(t, config)
		config.PeerTimeout = 400 * time.Millisecond
		client, _ := verbenatest.Connect(t, verbenatest.Open(t, config), patient)
		faults.CutLink()
		_, err := client.Recv(t.Context())
		require.ErrorIs(t, err, syscall.ETIMEDOUT)
	})
}

func TestTheNthCallFails(t *testing.T) {
	eachFaulty(t, func(t *testing.T, faults *verbenatest.Faults, config *channel.Config) {
		client, server := verbenatest.Connect(t, verbenatest.Open(t, config), verbenatest.Open(t, new(verbenatest.Faults).Apply(config)))
		fired := faults.FailNth(verbenatest.PostSend, 2)
		deliver(t, client, server, "first")
		require.False(t, fired())
		_ = client.SendBytes(t.Context(), []byte("second"))
		<-client.Done()
		require.True(t, fired())
		require.ErrorIs(t, client.Err(), verbenatest.ErrInjected)
	})
	require.Panics(t, func() { new(verbenatest.Faults).FailNth(verbenatest.AnyCall, 0) })
	require.Panics(t, func() { new(verbenatest.Faults).FailNth(200, 1) })
}

func TestAMemlockLimitRefusesAnEndpoint(t *testing.T) {
	var faults verbenatest.Faults
	faults.LimitMemlock(64 << 10)
	_, err := channel.Open(faults.Apply(&channel.Config{Transport: channel.RDMA}))
	var refusal *device.MemlockError
	require.ErrorAs(t, err, &refusal)
	require.EqualValues(t, 64<<10, refusal.Limit)
}

func TestTheLeastDeviceCarriesMessagesAndGrantsOnlyOnRDMA(t *testing.T) {
	eachFaulty(t, func(t *testing.T, faults *verbenatest.Faults, config *channel.Config) {
		faults.PlayDevice(verbenatest.Limits{QueueDepth: 2, CQEntries: 4, SGEs: 1, MTU: 256, NoInline: true, NoWindows: true, NoAtomics: true})
		client, server := verbenatest.Pair(t, config)
		deliver(t, client, server, "small")
		deliver(t, server, client, strings.Repeat("large", 40000))
		_, err := server.Grant(t.Context(), forgetfulAlloc(t, server), channel.AllowRead)
		if config.Transport != channel.RDMA {
			require.ErrorIs(t, err, errors.ErrUnsupported)
			return
		}
		require.NoError(t, err)
		require.Equal(t, 256, client.Choice().MTU)
	})
}

func TestJitterHarmsNothing(t *testing.T) {
	eachFaulty(t, func(t *testing.T, faults *verbenatest.Faults, config *channel.Config) {
		client, server := verbenatest.Pair(t, config)
		faults.Jitter(t)
		for i, end := 0, time.Now().Add(100*time.Millisecond); time.Now().Before(end); i++ {
			deliver(t, client, server, strconv.Itoa(i))
		}
	})
}

func TestHavocEndsAConnectionAndStopsWhenTold(t *testing.T) {
	eachFaulty(t, func(t *testing.T, faults *verbenatest.Faults, config *channel.Config) {
		client, _ := verbenatest.Pair(t, config)
		stop := faults.Havoc(t)
		<-client.Done()
		stop()
		client, server := verbenatest.Pair(t, config)
		deliver(t, client, server, "calm")
	})
}

func TestTheSeedOfAFailureIsPrintedAndCanBeSet(t *testing.T) {
	t.Setenv("VERBENA_TEST_SEED", "")
	require.Empty(t, record(func(t testing.TB) { verbenatest.Seed(t) }).log.String())

	var seed uint64
	r := record(func(t testing.TB) {
		seed = verbenatest.Seed(t)
		t.Errorf("wrong")
	})
	printed := regexp.MustCompile(`VERBENA_TEST_SEED=(\d+)`).FindStringSubmatch(r.log.String())
	require.Equal(t, []string{fmt.Sprint("VERBENA_TEST_SEED=", seed), fmt.Sprint(seed)}, printed)
	require.NotEqual(t, seed, verbenatest.Seed(t))

	t.Setenv("VERBENA_TEST_SEED", printed[1])
	require.Equal(t, seed, verbenatest.Seed(t))
	t.Setenv("VERBENA_TEST_SEED", "lucky")
	require.Contains(t, record(func(t testing.TB) { verbenatest.Seed(t) }).log.String(), `VERBENA_TEST_SEED is "lucky"`)
}
