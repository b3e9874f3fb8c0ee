// Package verbenaprom exports an endpoint's Stats to Prometheus.
//
// It is a module of its own, so that other users of Verbena do not depend on the Prometheus client.
package verbenaprom

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/verbena-rdma/verbena/channel"
)

// NewCollector returns a collector that takes one snapshot of ep for each scrape, also after ep is
// closed. To register several endpoints, tell them apart with [prometheus.WrapRegistererWith].
func NewCollector(ep *channel.Endpoint) prometheus.Collector { return newCollector(ep.Stats) }

type collector struct {
	stats            func() channel.Stats
	conns, errors    *prometheus.Desc
	rails, railBytes *prometheus.Desc
	plain            []*prometheus.Desc // in the order of samples
}

func newCollector(stats func() channel.Stats) *collector {
	c := &collector{
		stats:  stats,
		conns:  describe("connections", "Connections that are open.", "transport"),
		errors: describe("completion_errors_total", "Completions that failed.", "status"),

		rails:     describe("rails", "Rails of open connections, by local port.", "port", "state"),
		railBytes: describe("rail_bytes_total", "Payload that was sent, read or written on rails, by local port.", "port"),
	}
	for _, s := range samples(channel.Stats{}) {
		c.plain = append(c.plain, describe(s.name, s.help))
	}
	return c
}

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("verbena_"+name, help, labels, nil)
}

func (c *collector) Describe(descs chan<- *prometheus.Desc) {
	descs <- c.conns
	descs <- c.errors
	descs <- c.rails
	descs <- c.railBytes
	for _, desc := range c.plain {
		descs <- desc
	}
}

func (c *collector) Collect(metrics chan<- prometheus.Metric) {
	stats := c.stats()
	for i, s := range samples(stats) {
		metrics <- prometheus.MustNewConstMetric(c.plain[i], s.kind, s.value)
	}
	// A transport without connections reads 0, so that an alert can notice a fallback.
	for _, transport := range []channel.Transport{channel.SHM, channel.RDMA, channel.TCP} {
		metrics <- prometheus.MustNewConstMetric(c.conns, prometheus.GaugeValue, float64(stats.Conns[transport]), string(transport))
	}
	for _, port := range stats.Rails {
		metrics <- prometheus.MustNewConstMetric(c.rails, prometheus.GaugeValue, float64(port.Up), port.Port, "up")
		metrics <- prometheus.MustNewConstMetric(c.rails, prometheus.GaugeValue, float64(port.Down), port.Port, "down")
		metrics <- prometheus.MustNewConstMetric(c.railBytes, prometheus.CounterValue, float64(port.Bytes), port.Port)
	}
	for status, n := range stats.CompletionErrors {
		metrics <- prometheus.MustNewConstMetric(c.errors, prometheus.CounterValue, float64(n), status)
	}
}

type sample struct {
	name, help string
	kind       prometheus.ValueType
	value      float64
}

func counter(name string, value uint64, help string) sample {
	return sample{name + "_total", help, prometheus.CounterValue, float64(value)}
}

func gauge(name string, value int64, help string) sample {
	return sample{name, help, prometheus.GaugeValue, float64(value)}
}

func samples(s channel.Stats) []sample {
	return []sample{
		counter("connections_opened", s.ConnsOpened, "Connections that were established."),
		counter("connections_failed", s.ConnsFailed, "Connections that ended other than by a clean close."),
		counter("failovers", s.Failovers, "Rails that failed while their connection went on."),
		counter("handshakes_failed", s.HandshakesFailed, "Handshakes that failed."),

		counter("sent_messages", s.MessagesSent, "Messages that were sent."),
		counter("received_messages", s.MessagesReceived, "Messages that were received."),
		counter("sent_bytes", s.BytesSent, "Payload that was sent."),
		counter("received_bytes", s.BytesReceived, "Payload that was received."),
		counter("read_bytes", s.BytesRead, "Bytes read from the peers' grants."),
		counter("written_bytes", s.BytesWritten, "Bytes written to the peers' grants."),
		counter("copied_bytes", s.BytesCopied, "Payload that could not go without a copy."),
		counter("credit_stalls", s.CreditStalls, "Sends that waited for the peer to receive."),
		counter("doorbells", s.Doorbells, "Posts to send queues, each of one or more requests."),
		gauge("requests_in_flight", int64(s.InFlight), "Requests that a device has not yet reported done."),

		counter("polls", s.Polls, "Polls that found completions."),
		counter("completions", s.Completions, "Completions that were polled."),
		counter("completion_events", s.Events, "Events from completion channels."),
		counter("empty_completion_events", s.EmptyEvents, "Events after which the queue had nothing."),
		counter("ack_calls", s.AckCalls, "Calls that acknowledged events."),
		counter("arms", s.Arms, "Times that a completion queue was armed."),
		counter("parks", s.Parks, "Waits that polling did not end."),
		counter("reactor_wakeups", s.Wakeups, "Times that a reactor woke."),
		counter("cgo_calls", s.CCalls, "Calls into libibverbs on the data path."),

		counter("pool_misses", s.PoolMisses, "Buffers that were not pinned, because the pool was at its limit."),
		gauge("mapped_bytes", s.MappedBytes, "Memory of the pools, outside the Go heap and GOMEMLIMIT."),
		gauge("registered_bytes", s.RegisteredBytes, "Memory that is registered with devices."),
		gauge("buffers_in_use", int64(s.BuffersInUse), "Buffers that the user, a request or an unread message holds."),
	}
}
