// Package rpcprom exports the Stats of rpc's servers and clients, and so of vgrpc's, to Prometheus.
//
// It stands apart from the endpoint's collector, since importing package rpc starts goroutines.
package rpcprom

import (
	"strconv"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/verbena-rdma/verbena/rpc"
)

// NewServerCollector returns a collector that takes one snapshot for each scrape. Pass it the Stats method
// of an rpc.Server or a vgrpc.Server. To register several, tell them apart with [prometheus.WrapRegistererWith].
func NewServerCollector(stats func() rpc.ServerStats) prometheus.Collector {
	const side = "server"
	conns := describe(side, "connections", "Connections that are open.")
	busy := describe(side, "busy_workers", "Workers that are in a handler.")
	queued := describe(side, "queued_calls", "Calls that wait for a worker.")
	unknown := describe(side, "unknown_methods_total", "Calls and streams that had no handler.")
	calls := describeCalls(side, "method", "kind")
	return &collector{append(calls.all(), conns, busy, queued, unknown), func(metrics chan<- prometheus.Metric) {
		s := stats()
		metrics <- prometheus.MustNewConstMetric(conns, prometheus.GaugeValue, float64(s.Conns))
		metrics <- prometheus.MustNewConstMetric(busy, prometheus.GaugeValue, float64(s.BusyWorkers))
		metrics <- prometheus.MustNewConstMetric(queued, prometheus.GaugeValue, float64(s.Queued))
		metrics <- prometheus.MustNewConstMetric(unknown, prometheus.CounterValue, float64(s.UnknownMethods))
		for kind, methods := range map[string]map[string]rpc.CallStats{"call": s.Calls, "stream": s.Streams} {
			for method, counts := range methods {
				calls.collect(metrics, &counts, label(method), kind)
			}
		}
	}}
}

// NewClientCollector is NewServerCollector for the Stats method of an rpc.Client or a vgrpc.Client.
func NewClientCollector(stats func() rpc.ClientStats) prometheus.Collector {
	const side = "client"
	connects := describe(side, "connects_total", "Attempts to connect.", "outcome")
	calls := describeCalls(side, "kind")
	return &collector{append(calls.all(), connects), func(metrics chan<- prometheus.Metric) {
		s := stats()
		metrics <- prometheus.MustNewConstMetric(connects, prometheus.CounterValue, float64(s.Connects), "succeeded")
		metrics <- prometheus.MustNewConstMetric(connects, prometheus.CounterValue, float64(s.ConnectsFailed), "failed")
		calls.collect(metrics, &s.Calls, "call")
		calls.collect(metrics, &s.Streams, "stream")
	}}
}

type collector struct {
	descs   []*prometheus.Desc
	collect func(chan<- prometheus.Metric)
}

func (c *collector) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		descs <- desc
	}
}

func (c *collector) Collect(metrics chan<- prometheus.Metric) { c.collect(metrics) }

func describe(side, name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("verbena_rpc_"+side+"_"+name, help, labels, nil)
}

// label quotes a method's name that is not UTF-8, which Prometheus would refuse.
func label(method string) string {
	if utf8.ValidString(method) {
		return method
	}
	return strconv.Quote(method)
}

// callDescs describe an rpc.CallStats.
type callDescs struct{ inFlight, ended, latency *prometheus.Desc }

func describeCalls(side string, labels ...string) callDescs {
	return callDescs{
		inFlight: describe(side, "in_flight", "Calls and streams that have not ended.", labels...),
		ended:    describe(side, "ended_total", "Calls and streams that have ended.", append([]string{"outcome"}, labels...)...),
		latency:  describe(side, "latency_seconds", "How long they lasted.", labels...),
	}
}

func (d callDescs) all() []*prometheus.Desc {
	return []*prometheus.Desc{d.inFlight, d.ended, d.latency}
}

func (d callDescs) collect(metrics chan<- prometheus.Metric, s *rpc.CallStats, labels ...string) {
	metrics <- prometheus.MustNewConstMetric(d.inFlight, prometheus.GaugeValue, float64(s.InFlight), labels...)
	for outcome, n := range map[string]uint64{"succeeded": s.Succeeded, "failed": s.Failed, "cancelled": s.Cancelled, "expired": s.Expired} {
		metrics <- prometheus.MustNewConstMetric(d.ended, prometheus.CounterValue, float64(n), append([]string{outcome}, labels...)...)
	}
	var count uint64
	buckets := map[float64]uint64{}
	for i, n := range s.Latency.Counts {
		count += n
		if i < len(s.Latency.Counts)-1 { // the last has no bound
			buckets[s.Latency.Bound(i).Seconds()] = count
		}
	}
	metrics <- prometheus.MustNewConstHistogram(d.latency, count, s.Latency.Sum.Seconds(), buckets, labels...)
}
