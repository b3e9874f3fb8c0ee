package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/verbena-rdma/verbena/internal/units"
)

// reportVersion changes when a field of the JSON is removed or changes its meaning.
const reportVersion = 1

type report struct {
	Version  int       `json:"version"`
	Runs     int       `json:"runs"`
	Quick    bool      `json:"quick"`
	Machines []machine `json:"machines"`
	Results  []result  `json:"results"`
}

type machine struct {
	Where    place  `json:"where"`
	CPU      string `json:"cpu"`
	Cores    int    `json:"cores"`
	Kernel   string `json:"kernel"`
	Go       string `json:"go"`
	Device   string `json:"device,omitempty"`
	Emulated bool   `json:"emulated"`
}

type result struct {
	Row    int      `json:"row"`
	Where  place    `json:"where"`
	Work   string   `json:"work"`
	Metric string   `json:"metric"`
	Unit   string   `json:"unit"`
	Ours   *summary `json:"ours,omitempty"`
	Peer   *summary `json:"peer,omitempty"`
	Ratio  float64  `json:"ratio,omitempty"` // of the medians, ours to the peer's
	Target bound    `json:"target"`          // on the ratio, or on ours if there is no peer
	Met    bool     `json:"met"`
	Error  string   `json:"error,omitempty"`
}

type summary struct {
	Name     string    `json:"name"`
	Settings string    `json:"settings,omitempty"`
	Median   float64   `json:"median"`
	Min      float64   `json:"min"`
	Max      float64   `json:"max"`
	Samples  []float64 `json:"samples"`
}

// measure takes targets that share a place.
func (r *rig) measure(ctx context.Context, targets []target) report {
	var probes []*probe
	for _, t := range targets {
		if probes = append(probes, t.ours); t.peer != nil {
			probes = append(probes, t.peer)
		}
	}
	taken := r.repeat(ctx, probes)
	if ctx.Err() != nil {
		return report{}
	}
	part := report{Machines: []machine{r.machine(targets[0].where)}}
	for _, t := range targets {
		part.Results = append(part.Results, judge(t, taken))
	}
	return part
}

func (r *rig) machine(where place) machine {
	m := machine{Where: where, CPU: runtime.GOARCH, Cores: runtime.NumCPU(), Go: runtime.Version()}
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease") // what is unknown stays blank
	m.Kernel = strings.TrimSpace(string(kernel))
	info, _ := os.ReadFile("/proc/cpuinfo")
	for line := range strings.Lines(string(info)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			m.CPU = strings.TrimSpace(value)
		}
	}
	if where == onRDMA && r.card != nil {
		m.Device = r.card.String()
	}
	return m
}

func judge(t target, taken map[*probe]*series) result {
	r := result{Row: t.row, Where: t.where, Work: t.work, Metric: t.metric.name, Unit: t.metric.unit, Target: t.bound}
	var err, peerErr error
	r.Ours, err = summarise(t.ours, taken[t.ours], t.metric)
	if t.peer != nil {
		r.Peer, peerErr = summarise(t.peer, taken[t.peer], t.metric)
	}
	switch err = cmp.Or(err, peerErr); {
	case err != nil:
		r.Error = err.Error()
	case t.peer == nil:
		// A count is judged as printed, since it includes a few things that do not grow with the work.
		r.Met = t.bound.holds(math.Round(r.Ours.Median*100) / 100)
	case max(r.Peer.Median, t.bound.Floor) == 0:
		r.Error = r.Peer.Name + " measured zero"
	default:
		r.Ratio = max(r.Ours.Median, t.bound.Floor) / max(r.Peer.Median, t.bound.Floor)
		r.Met = t.bound.holds(r.Ratio)
	}
	return r
}

func summarise(p *probe, taken *series, m metric) (*summary, error) {
	if taken.err != nil {
		return nil, taken.err
	}
	s := &summary{Name: p.name, Settings: p.settings}
	for _, one := range taken.samples {
		value, ok := one[m]
		if !ok {
			return nil, fmt.Errorf("%s does not measure the %s", p.name, m.name)
		}
		s.Samples = append(s.Samples, value)
	}
	sorted := slices.Sorted(slices.Values(s.Samples))
	n := len(sorted)
	s.Median, s.Min, s.Max = (sorted[(n-1)/2]+sorted[n/2])/2, sorted[0], sorted[n-1]
	return s, nil
}

func (r *report) add(part report) {
	r.Machines = append(r.Machines, part.Machines...)
	r.Results = append(r.Results, part.Results...)
	slices.SortStableFunc(r.Results, func(a, b result) int { return cmp.Compare(a.Row, b.Row) })
}

func (r report) write(name string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(name, append(text, '\n'), 0o644)
}

// print writes a table that is also Markdown.
func (r report) print(w io.Writer) {
	table := tabwriter.NewWriter(w, 0, 0, 1, ' ', 0)
	line := func(cells ...string) { fmt.Fprintf(table, "| %s\t|\n", strings.Join(cells, "\t| ")) }
	line("Row", "Work", "Verbena", "Spread", "Peer", "Peer's", "Spread", "Ratio", "Target", "Met")
	line(slices.Repeat([]string{"---"}, 10)...)
	met := 0
	for _, row := range r.Results {
		line(row.cells()...)
		if row.Met {
			met++
		}
	}
	table.Flush()
	fmt.Fprintf(w, "\n%d of %d met. Figures are medians of %d run(s); the spread is their range, as a share of the median.\n",
		met, len(r.Results), r.Runs)
	if r.Quick {
		fmt.Fprintln(w, "This was a quick run: its figures and verdicts mean little.")
	}
	for _, m := range r.Machines {
		fmt.Fprintf(w, "%s: %d cores of %s, Linux %s, %s", m.Where, m.Cores, m.CPU, m.Kernel, m.Go)
		if m.Device != "" {
			fmt.Fprint(w, ", ", m.Device)
		}
		if m.Where == onModel {
			fmt.Fprint(w, "; a timing model of a card, so no figure is one for hardware")
		}
		if m.Emulated {
			fmt.Fprint(w, "; Soft-RoCE on an emulated processor, so only ratios count")
		}
		fmt.Fprintln(w)
	}
	for _, row := range r.Results {
		if row.Peer != nil && row.Peer.Settings != "" {
			fmt.Fprintf(w, "row %d (%s): the peer was fastest with %s\n", row.Row, row.Work, row.Peer.Settings)
		}
		if row.Error != "" {
			fmt.Fprintf(w, "row %d (%s): %s\n", row.Row, row.Work, row.Error)
		}
	}
}

func (r result) cells() []string {
	peer, ratio, target, verdict := "", "", fmt.Sprintf("%s %g", r.Target.Kind, r.Target.Limit), "NO"
	if r.Peer != nil {
		peer, target = r.Peer.Name, target+"x"
	}
	if r.Ratio != 0 {
		ratio = fmt.Sprintf("%.3gx", r.Ratio)
	}
	if r.Error != "" {
		verdict = "ERROR"
	} else if r.Met {
		verdict = "yes"
	}
	return slices.Concat([]string{fmt.Sprint(r.Row), r.Work}, r.Ours.cells(r.Unit),
		[]string{peer}, r.Peer.cells(r.Unit), []string{ratio, target, verdict})
}

func (s *summary) cells(unit string) []string {
	if s == nil {
		return []string{"", ""}
	}
	value, spread := strings.TrimSpace(fmt.Sprintf("%.2f %s", s.Median, unit)), ""
	switch unit {
	case median.unit:
		value = units.Nanoseconds(s.Median)
	case rate.unit, bandwidth.unit:
		value = units.Scaled(s.Median, unit)
	}
	if len(s.Samples) > 1 && s.Median >= 0.005 {
		spread = fmt.Sprintf("%.0f%%", 100*(s.Max-s.Min)/s.Median)
	}
	return []string{value, spread}
}
