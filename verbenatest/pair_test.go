//go:build linux

package verbenatest_test

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestPairIsConnectedOnTheTransportAskedFor(t *testing.T) {
	for _, transport := range verbenatest.Transports() {
		t.Run(string(transport), func(t *testing.T) {
			verbenatest.CheckLeaks(t)
			client, server := verbenatest.Pair(t, &channel.Config{Transport: transport})
			require.Equal(t, transport, client.Transport())
			deliver(t, client, server, "ping")
			deliver(t, server, client, "pong")
		})
	}
}

func TestStreamPairIsConnected(t *testing.T) {
	for _, transport := range verbenatest.Transports() {
		t.Run(string(transport), func(t *testing.T) {
			verbenatest.CheckLeaks(t)
			client, server := verbenatest.StreamPair(t, &channel.Config{Transport: transport})
			_, err := io.WriteString(client, "ping")
			require.NoError(t, err)
			require.NoError(t, client.Close())
			got, err := io.ReadAll(server)
			require.NoError(t, err)
			require.Equal(t, "ping", string(got))
		})
	}
}

func TestCleanUpDoesNotLingerOnADeadLink(t *testing.T) {
	verbenatest.CheckLeaks(t)
	var client *channel.Conn
	r := record(func(t testing.TB) {
		var faults verbenatest.Faults
		client, _ = verbenatest.Pair(t, faults.Apply(&channel.Config{Linger: time.Hour, PeerTimeout: time.Hour}))
		faults.StallLink()
	})
	require.False(t, r.failed, r.log.String())
	require.ErrorIs(t, client.SendBytes(t.Context(), nil), net.ErrClosed)
}

func TestAMissingDeviceFailsATestThatAskedForOne(t *testing.T) {
	t.Setenv("VERBENA_TEST_RDMA", "")
	require.Equal(t, []channel.Transport{channel.SHM, channel.TCP}, verbenatest.Transports())
	t.Setenv("VERBENA_TEST_RDMA", "1")
	require.Contains(t, verbenatest.Transports(), channel.RDMA)

	r := record(func(t testing.TB) { verbenatest.Pair(t, &channel.Config{Transport: channel.RDMA, Devices: "absent0"}) })
	require.True(t, r.failed)
	require.Contains(t, r.log.String(), "open endpoint")
}
