//go:build linux

package verbenatest_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestConnectionsSpreadOverTheFastestNICs(t *testing.T) {
	type counts map[string]int
	for name, c := range map[string]struct {
		client, server     []float64
		atClient, atServer counts
	}{
		"both ends":  {[]float64{25, 400, 400}, []float64{25, 400, 400}, counts{"soft1": 3, "soft2": 3}, counts{"soft1": 3, "soft2": 3}},
		"the client": {[]float64{400, 25, 400}, []float64{400}, counts{"soft0": 3, "soft2": 3}, counts{"soft0": 6}},
		"the server": {[]float64{400}, []float64{25, 400, 400, 400}, counts{"soft0": 6}, counts{"soft1": 2, "soft2": 2, "soft3": 2}},
	} {
		t.Run(name, func(t *testing.T) {
			verbenatest.CheckLeaks(t)
			open := func(speeds []float64) *channel.Endpoint {
				host := verbenatest.NewHost(len(speeds))
				for i, gbps := range speeds {
					host.NICs[i].PlayDevice(verbenatest.Limits{Gbps: gbps})
				}
				return verbenatest.Open(t, host.Apply(&channel.Config{Transport: channel.RDMA}))
			}
			from, to := open(c.client), open(c.server)
			atClient, atServer := counts{}, counts{}
			for range 6 {
				client, server := verbenatest.Connect(t, from, to)
				deliver(t, client, server, "hello")
				atClient[client.Choice().Device]++
				atServer[server.Choice().Device]++
			}
			require.Equal(t, c.atClient, atClient)
			require.Equal(t, c.atServer, atServer)
		})
	}
}
