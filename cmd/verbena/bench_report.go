package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/units"
)

type benchReport struct {
	Version    versionReport  `json:"verbena"`
	Server     string         `json:"server,omitempty"` // empty for a second process on this host
	Path       bench.Path     `json:"path"`
	Processors int            `json:"gomaxprocs"`
	Conns      int            `json:"conns"`
	Duration   time.Duration  `json:"duration_ns"`
	Settings   bench.Settings `json:"settings"`
	Modelled   bool           `json:"modelled,omitempty"`
	Results    []comparison   `json:"results"`
}

type comparison struct {
	Work    bench.Work `json:"work"`
	Size    int        `json:"size"`
	Verbena *figures   `json:"verbena"`
	TCP     *figures   `json:"go_tcp,omitempty"`
}

type figures struct {
	Messages  int64    `json:"messages"`
	Rate      float64  `json:"messages_per_second"`
	Bandwidth float64  `json:"bytes_per_second"`
	ClientCPU float64  `json:"client_cpu_ns_per_message"`
	ServerCPU float64  `json:"server_cpu_ns_per_message"`
	Latency   *latency `json:"round_trip_ns,omitempty"`
}

type latency struct {
	P50  time.Duration `json:"p50"`
	P90  time.Duration `json:"p90"`
	P99  time.Duration `json:"p99"`
	P999 time.Duration `json:"p99.9"`
	Max  time.Duration `json:"max"`
}

func figuresOf(r bench.Result) *figures {
	f := &figures{
		Messages: r.Messages, Rate: r.Rate(), Bandwidth: r.Bandwidth(),
		ClientCPU: r.Per(int64(r.Client.CPU)), ServerCPU: r.Per(int64(r.Server.CPU)),
	}
	if h := r.Latency; h != nil {
		f.Latency = &latency{h.Percentile(50), h.Percentile(90), h.Percentile(99), h.Percentile(99.9), h.Max()}
	}
	return f
}

func (r benchReport) print(w io.Writer, colour bool) {
	fmt.Fprintf(w, "Transport  %s, %s\n", bold.paint(r.Path.Transport, colour), r.why())
	for _, passed := range r.Path.PassedOver {
		fmt.Fprintf(w, "           not %s: %s\n", passed.Transport, passed.Reason)
	}
	fmt.Fprintf(w, "Path       %v\n", r.Path)
	if r.Modelled {
		fmt.Fprintln(w, "           a timing model, not a card: the bytes of blocks, and of messages over 64 KiB, do not move")
	}
	fmt.Fprintf(w, "Server     %s\n", cmp.Or(r.Server, "a second process on this host"))
	fmt.Fprintf(w, "Settings   %s\n", r.settings())

	var roundTrips, oneWay, blocks []comparison
	for _, row := range r.Results {
		switch row.Work {
		case bench.RoundTrip:
			roundTrips = append(roundTrips, row)
		case bench.Blocks:
			blocks = append(blocks, row)
		default:
			oneWay = append(oneWay, row)
		}
	}
	r.table(w, colour, "Round trip", "median\tp99\tp99.9\tCPU", roundTrips)
	r.table(w, colour, "One way", "messages\tbandwidth\tCPU", oneWay)
	r.table(w, colour, "Block lists", "blocks\tbandwidth\tCPU", blocks)
	fmt.Fprintln(w, "\nCPU is the processor time of both ends for one round trip, message or block.")
}

func (r benchReport) why() string {
	switch r.Path.Transport {
	case r.Settings.Transport:
		return "as asked"
	case "shm":
		return "the fastest, since both ends share a host, a network namespace and a user"
	}
	return "the fastest that works"
}

func (r benchReport) settings() string {
	s := r.Settings
	wait := "default spin"
	if s.BusyPoll {
		wait = "busy polling"
	} else if s.Spin != nil {
		wait = "spin " + s.Spin.String()
	}
	parts := []string{fmt.Sprintf("%d connection(s), %v a measurement, GOMAXPROCS %d", r.Conns, r.Duration, r.Processors), wait}
	if r.Path.Transport == "rdma" {
		parts = append(parts, fmt.Sprintf("traffic class %d, service level %d", s.TrafficClass, s.ServiceLevel))
	}
	return strings.Join(parts, ", ")
}

// table puts Verbena's figures and Go's side by side.
func (r benchReport) table(w io.Writer, colour bool, title, columns string, rows []comparison) {
	if len(rows) == 0 {
		return
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "%s\t| %s: %s", title, r.Path.Transport, columns)
	if rows[0].TCP != nil {
		fmt.Fprintf(table, "\t| Go TCP: %s\t| speed-up", columns)
	}
	for _, row := range rows {
		label := units.Size(row.Size)
		if row.Work == bench.Batched {
			label += " batched"
		}
		fmt.Fprintf(table, "\n%s\t| %s", label, row.Verbena.cells())
		if row.TCP != nil {
			fmt.Fprintf(table, "\t| %s\t| %.1fx", row.TCP.cells(), row.speedUp())
		} else if rows[0].TCP != nil {
			fmt.Fprint(table, "\t|")
		}
	}
	table.Flush()
	heading, body, _ := strings.Cut(text.String(), "\n")
	fmt.Fprintf(w, "\n%s\n%s\n", bold.paint(heading, colour), body)
}

func (f *figures) cells() string {
	cpu := units.Nanoseconds(f.ClientCPU + f.ServerCPU)
	if l := f.Latency; l != nil {
		return strings.Join([]string{
			units.Nanoseconds(float64(l.P50)), units.Nanoseconds(float64(l.P99)), units.Nanoseconds(float64(l.P999)), cpu,
		}, "\t")
	}
	return strings.Join([]string{units.Scaled(f.Rate, "/s"), units.Scaled(f.Bandwidth, "B/s"), cpu}, "\t")
}

func (c comparison) speedUp() float64 {
	if c.Work == bench.RoundTrip {
		return float64(c.TCP.Latency.P50) / float64(c.Verbena.Latency.P50)
	}
	return c.Verbena.Rate / c.TCP.Rate
}
