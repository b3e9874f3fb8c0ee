package verbenaprom

import (
	"os"
	"reflect"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/channel"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// scrape gives each series by its name and the values of its labels.
func scrape(t *testing.T, registry prometheus.Gatherer) map[string]float64 {
	families, err := registry.Gather()
	require.NoError(t, err)
	series := map[string]float64{}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			name := family.GetName()
			for _, label := range metric.GetLabel() {
				name += " " + label.GetValue()
			}
			series[name] = metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
		}
	}
	return series
}

func TestEveryFieldOfStatsIsExportedUnderItsName(t *testing.T) {
	names := map[string]string{
		"MessagesSent": "sent_messages_total", "MessagesReceived": "received_messages_total",
		"BytesRead": "read_bytes_total", "BytesWritten": "written_bytes_total", "Failovers": "failovers_total",
		"BytesSent": "sent_bytes_total", "BytesReceived": "received_bytes_total", "BytesCopied": "copied_bytes_total",
		"CreditStalls": "credit_stalls_total", "Doorbells": "doorbells_total", "InFlight": "requests_in_flight",
		"Polls": "polls_total", "Completions": "completions_total", "Events": "completion_events_total",
		"EmptyEvents": "empty_completion_events_total", "AckCalls": "ack_calls_total", "Arms": "arms_total",
		"Parks": "parks_total", "PoolMisses": "pool_misses_total", "CCalls": "cgo_calls_total",
		"Wakeups": "reactor_wakeups_total", "ConnsOpened": "connections_opened_total",
		"ConnsFailed": "connections_failed_total", "HandshakesFailed": "handshakes_failed_total",
		"MappedBytes": "mapped_bytes", "RegisteredBytes": "registered_bytes", "BuffersInUse": "buffers_in_use",
	}
	var stats channel.Stats
	stats.Conns, stats.CompletionErrors = map[channel.Transport]int{channel.RDMA: 3}, map[string]uint64{"flushed": 4}
	stats.Rails = []channel.RailStats{{Port: "mlx5_0:1", Up: 5, Down: 6, Bytes: 7}}
	want := map[string]float64{
		"verbena_rails mlx5_0:1 up": 5, "verbena_rails mlx5_0:1 down": 6, "verbena_rail_bytes_total mlx5_0:1": 7,
		"verbena_connections rdma": 3, "verbena_connections shm": 0, "verbena_connections tcp": 0,
		"verbena_completion_errors_total flushed": 4,
	}
	manual, err := os.ReadFile("../docs/observability.md")
	require.NoError(t, err)
	for i, field := range reflect.VisibleFields(reflect.TypeFor[channel.Stats]()) {
		if field.Anonymous || field.Name == "Conns" || field.Name == "CompletionErrors" || field.Name == "Rails" {
			continue
		}
		require.Contains(t, names, field.Name, "the collector leaves out a field")
		reflect.ValueOf(&stats).Elem().FieldByIndex(field.Index).Set(reflect.ValueOf(100 + i).Convert(field.Type))
		want["verbena_"+names[field.Name]] = float64(100 + i)
		assert.Contains(t, string(manual), "| `"+field.Name+"` | `"+names[field.Name]+"` |")
	}

	c := newCollector(func() channel.Stats { return stats })
	registry := prometheus.NewPedanticRegistry()
	require.NoError(t, registry.Register(c))
	assert.Equal(t, want, scrape(t, registry))
	problems, err := testutil.CollectAndLint(c)
	require.NoError(t, err)
	assert.Empty(t, problems)
}
