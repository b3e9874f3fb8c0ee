package rpcprom

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/prometheus/common/expfmt"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/rpc/rpctest"
)

func TestMain(m *testing.M) {
	rpctest.StopDefaultPool()
	goleak.VerifyTestMain(m)
}

func TestEveryFieldIsExportedAndInTheManual(t *testing.T) {
	counts := rpc.CallStats{InFlight: 1, Succeeded: 2, Failed: 3, Cancelled: 4, Expired: 5}
	counts.Latency = rpc.Histogram{Counts: [28]uint64{0: 6, 2: 7, 27: 1}, Sum: 90 * time.Second}
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(
		NewServerCollector(func() rpc.ServerStats {
			return rpc.ServerStats{
				Conns: 11, BusyWorkers: 12, Queued: 13, UnknownMethods: 14,
				Calls: map[string]rpc.CallStats{"get": counts}, Streams: map[string]rpc.CallStats{"\xff": {InFlight: 15}},
			}
		}),
		NewClientCollector(func() rpc.ClientStats { return rpc.ClientStats{Connects: 16, ConnectsFailed: 17, Streams: counts} }),
	)
	problems, err := testutil.GatherAndLint(registry)
	require.NoError(t, err)
	assert.Empty(t, problems)

	manual, err := os.ReadFile("../../docs/observability.md")
	require.NoError(t, err)
	families, err := registry.Gather()
	require.NoError(t, err)
	var scraped strings.Builder
	for _, family := range families {
		_, err := expfmt.MetricFamilyToText(&scraped, family)
		require.NoError(t, err)
		assert.Contains(t, string(manual), "`"+strings.SplitN(family.GetName(), "_", 4)[3])
	}
	for _, line := range []string{
		`server_connections 11`, `server_busy_workers 12`, `server_queued_calls 13`, `server_unknown_methods_total 14`,
		`server_in_flight{kind="call",method="get"} 1`, `server_in_flight{kind="stream",method="\"\\xff\""} 15`,
		`server_ended_total{kind="call",method="get",outcome="succeeded"} 2`, `client_ended_total{kind="stream",outcome="failed"} 3`,
		`client_ended_total{kind="stream",outcome="cancelled"} 4`, `client_ended_total{kind="stream",outcome="expired"} 5`,
		`client_connects_total{outcome="succeeded"} 16`, `client_connects_total{outcome="failed"} 17`,
		`client_latency_seconds_bucket{kind="stream",le="2e-06"} 6`, `client_latency_seconds_bucket{kind="stream",le="4e-06"} 13`,
		`client_latency_seconds_bucket{kind="stream",le="67.108864"} 13`, `client_latency_seconds_bucket{kind="stream",le="+Inf"} 14`,
		`client_latency_seconds_sum{kind="stream"} 90`,
	} {
		assert.Contains(t, scraped.String(), "\nverbena_rpc_"+line+"\n")
	}
}
