package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/selftest"
	"github.com/verbena-rdma/verbena/internal/units"
)

type selftestReport struct{ selftest.Report }

var resultStyles = map[selftest.Status]style{selftest.Passed: green, selftest.Skipped: faint, selftest.Warned: yellow}

func (r selftestReport) print(w io.Writer, colour bool) {
	if r.OneHost {
		printHost(w, bold.paint("Both ends, on one host", colour), r.Client)
	} else {
		printHost(w, bold.paint("Client", colour), r.Client)
		printHost(w, bold.paint("Server", colour), r.Server)
	}
	if r.Route != nil {
		fmt.Fprintf(w, "%s  %v\n\n", bold.paint("Route", colour), r.Route)
	}
	var statusWidth, checkWidth int
	for _, c := range r.Checks {
		statusWidth, checkWidth = max(statusWidth, len(c.Status)), max(checkWidth, len(c.Check))
	}
	for _, c := range r.Checks {
		label := cmp.Or(resultStyles[c.Status], red).paint(fmt.Sprintf("%-*s", statusWidth, c.Status), colour)
		line := fmt.Sprintf("%s  %-*s  %5.2fs  %s", label, checkWidth, c.Check, c.Elapsed.Seconds(), c.Detail)
		fmt.Fprintln(w, strings.TrimRight(line, " "))
	}
	r.printMeasurements(w)
	switch faults := r.Faults(); {
	case r.Passed:
		fmt.Fprintf(w, "\n%s\n", green.paint("Passed.", colour))
	case len(faults) == 0:
		fmt.Fprintf(w, "\n%s\n", red.paint("Interrupted.", colour))
	default:
		fmt.Fprintf(w, "\n%s %s\n", red.paint("Failed:", colour), strings.Join(faults, ", "))
	}
}

func printHost(w io.Writer, title string, h *selftest.Host) {
	if h == nil {
		return
	}
	row := func(label, format string, args ...any) {
		fmt.Fprintf(w, "  %-9s %s\n", label, fmt.Sprintf(format, args...))
	}
	memlock := "no memlock limit"
	if h.Memlock != nil {
		memlock = "memlock limit " + units.Size(int(*h.Memlock))
	}
	var settings []string
	for _, name := range slices.Sorted(maps.Keys(h.Settings)) {
		settings = append(settings, fmt.Sprintf("%s=%q", name, h.Settings[name]))
	}
	fmt.Fprintln(w, title)
	row("verbena", "%s %s", h.Verbena, h.Platform)
	row("system", "%s, %d CPUs, pages of %s, %s", cmp.Or(h.System, "unknown"), h.CPUs, units.Size(h.PageSize), memlock)
	row("kernel", "%s", cmp.Or(h.Kernel, "unknown"))
	row("library", "%s", cmp.Or(h.Library, "none"))
	row("settings", "%s", cmp.Or(strings.Join(settings, " "), "none"))
	for _, c := range h.Cards {
		row("card", "%s: provider %s, part %s, firmware %s", c.Name, cmp.Or(c.Provider, "unknown"), strings.TrimSpace(c.Part+" "+c.Board), c.Firmware)
		features := slices.Clone(c.Capabilities)
		if c.SRQ {
			features = append(features, "srq")
		}
		row("", "claims %s", cmp.Or(strings.Join(features, ", "), "nothing optional"))
		if len(c.Quirks) > 0 {
			row("", "quirks: %s", strings.Join(c.Quirks, ", "))
		}
		for _, p := range c.Ports {
			row("", "port %d is %s: %s, %g Gb/s, MTU %d", p.Port, p.State, p.LinkLayer, p.Gbps, p.MTU)
		}
		if c.Unusable != "" {
			row("", "left out: %s", c.Unusable)
		}
	}
	fmt.Fprintln(w)
}

func (r selftestReport) printMeasurements(w io.Writer) {
	if len(r.Measurements) == 0 {
		return
	}
	fmt.Fprintln(w)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "Work\tVerbena\tperftest")
	for _, m := range r.Measurements {
		cell := func(f *selftest.Figure) string {
			switch {
			case f == nil:
				return "-"
			case m.Work == bench.RoundTrip:
				return units.Nanoseconds(float64(f.RoundTrip))
			}
			return units.Scaled(f.Rate, "/s") + ", " + units.Scaled(f.Rate*float64(m.Size), "B/s")
		}
		fmt.Fprintf(table, "%s of %s\t%s\t%s\n", m.Work, units.Size(m.Size), cell(&m.Verbena), cell(m.Perftest))
	}
	table.Flush()
}
