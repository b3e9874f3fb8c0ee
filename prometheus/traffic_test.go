//go:build linux

//verbena:rdma TestTraffic

package verbenaprom

import (
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestTrafficShowsOnEachEndpointAndOutlastsClose(t *testing.T) {
	for _, transport := range verbenatest.Transports() {
		t.Run(string(transport), func(t *testing.T) {
			config := &channel.Config{Transport: transport}
			from, to := verbenatest.Open(t, config), verbenatest.Open(t, config)
			registry := prometheus.NewPedanticRegistry()
			for name, ep := range map[string]*channel.Endpoint{"from": from, "to": to} {
				require.NoError(t, prometheus.WrapRegistererWith(prometheus.Labels{"endpoint": name}, registry).Register(NewCollector(ep)))
			}
			client, server := verbenatest.Connect(t, from, to)
			require.NoError(t, client.SendBytes(t.Context(), make([]byte, 1000)))
			m, err := server.Recv(t.Context())
			require.NoError(t, err)
			m.Release()

			series := scrape(t, registry)
			assert.EqualValues(t, 1, series["verbena_connections from "+string(transport)])
			assert.EqualValues(t, 1000, series["verbena_received_bytes_total to"])
			assert.Zero(t, series["verbena_received_bytes_total from"])

			require.NoError(t, from.Close())
			series = scrape(t, registry)
			assert.Zero(t, series["verbena_connections from "+string(transport)])
			assert.EqualValues(t, 1000, series["verbena_sent_bytes_total from"])
		})
	}
}
