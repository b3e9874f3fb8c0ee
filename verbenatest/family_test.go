//go:build linux

package verbenatest_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func exchange(t *testing.T, client, server *channel.Conn) {
	t.Helper()
	require.Equal(t, channel.RDMA, client.Choice().Transport)
	deliver(t, client, server, "small")
	deliver(t, server, client, strings.Repeat("large", 40000))
}

func TestEachFamilyCarriesMessagesAndGrants(t *testing.T) {
	for _, family := range verbenatest.Families() {
		t.Run(string(family), func(t *testing.T) {
			verbenatest.CheckLeaks(t)
			var faults verbenatest.Faults
			faults.PlayFamily(family)
			client, server := verbenatest.Pair(t, faults.Apply(&channel.Config{Transport: channel.RDMA}))
			exchange(t, client, server)
			b, err := server.Alloc(t.Context(), 100)
			require.NoError(t, err)
			defer b.Release()
			grant, err := server.Grant(t.Context(), b, channel.AllowRead)
			require.NoError(t, err)
			require.NoError(t, grant.Revoke())
		})
	}
}

func TestHostsOfDifferentFamiliesConnect(t *testing.T) {
	verbenatest.CheckLeaks(t)
	families := verbenatest.Families()
	for i, family := range families {
		a, b := verbenatest.NewHost(1), verbenatest.NewHost(1)
		a.NICs[0].PlayFamily(family)
		b.NICs[0].PlayFamily(families[(i+1)%len(families)])
		client, server := verbenatest.Connect(t, verbenatest.Open(t, a.Apply(nil)), verbenatest.Open(t, b.Apply(nil)))
		exchange(t, client, server)
	}
}

func TestTheFamiliesAreThoseNamed(t *testing.T) {
	require.Equal(t, []verbenatest.Family{
		verbenatest.MLX5, verbenatest.Broadcom, verbenatest.Intel, verbenatest.AMD, verbenatest.Azure,
	}, verbenatest.Families())
	require.PanicsWithValue(t, `verbenatest: PlayFamily("efa") needs one of ["mlx5" "broadcom" "intel" "amd" "azure"]`,
		func() { new(verbenatest.Faults).PlayFamily("efa") })
}
