package main

import (
	"bytes"
	"context"
	"fmt"
	"image/color"
	"math"
	"os"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/units"
)

var chartSizes = []int{64, 256, kib, 4 * kib, 16 * kib, 64 * kib, 256 * kib, mib, 4 * mib}

// A panel is one plot of the chart. Each of its curves has a probe for each size.
type panel struct {
	title  string
	metric metric
	label  func(float64) string
	curves [len(curveStyles)][]*probe
}

// The colours stay apart for readers who cannot tell red from green.
var curveStyles = [...]struct {
	name   string
	colour color.RGBA
	shape  draw.GlyphDrawer
}{
	{"Verbena (shm)", color.RGBA{0x7b, 0x32, 0x94, 0xff}, draw.CircleGlyph{}},
	{"UCX (shared memory)", color.RGBA{0xe6, 0x9f, 0x00, 0xff}, draw.BoxGlyph{}},
	{"Go TCP (loopback)", color.RGBA{0x55, 0x55, 0x55, 0xff}, draw.PyramidGlyph{}},
}

func drawChart(ctx context.Context, r *rig, file string) error {
	panels := []*panel{
		{title: "Round trip, median (lower is better)", metric: median, label: units.Nanoseconds},
		{title: "Bandwidth, one way (higher is better)", metric: bandwidth, label: func(v float64) string { return units.Scaled(v, "B/s") }},
	}
	var probes []*probe
	for _, size := range chartSizes {
		for i, work := range []bench.Work{bench.RoundTrip, bench.OneWay} {
			test := []string{"tag_lat", "tag_bw"}[i]
			for curve, p := range []*probe{jobProbe(messages("shm", work, size)), ucx(test, size), jobProbe(goTCP(work, size))} {
				panels[i].curves[curve] = append(panels[i].curves[curve], p)
				probes = append(probes, p)
			}
		}
	}
	taken := r.repeat(ctx, probes)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	var plots []*plot.Plot
	for _, p := range panels {
		drawn, err := p.plot(taken)
		if err != nil {
			return err
		}
		plots = append(plots, drawn)
	}

	image := vgsvg.New(28*vg.Centimeter, 11*vg.Centimeter)
	canvas := draw.New(image)
	canvas.SetColor(color.White) // or the text would vanish on a dark page
	canvas.Fill(canvas.Path())
	const pad = 4 * vg.Millimeter
	tiles := draw.Tiles{Rows: 1, Cols: len(plots), PadX: 2 * pad, PadTop: pad, PadBottom: pad, PadLeft: pad, PadRight: pad}
	for i, tile := range plot.Align([][]*plot.Plot{plots}, tiles, canvas)[0] {
		plots[i].Draw(tile)
	}
	var svg bytes.Buffer
	if _, err := image.WriteTo(&svg); err != nil {
		return err
	}
	return os.WriteFile(file, svg.Bytes(), 0o644)
}

func (p *panel) plot(taken map[*probe]*series) (*plot.Plot, error) {
	drawn := plot.New()
	drawn.Title.Text, drawn.X.Label.Text = p.title, "Message size"
	drawn.X.Scale, drawn.Y.Scale = plot.LogScale{}, plot.LogScale{}
	drawn.Legend.Top, drawn.Legend.Left = p.metric == median, p.metric == median
	drawn.Legend.Padding = vg.Millimeter
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{Y: 0xe0}, color.Gray{Y: 0xe0}
	drawn.Add(grid)
	for i, style := range curveStyles {
		var points plotter.XYs
		for j, one := range p.curves[i] {
			s, err := summarise(one, taken[one], p.metric)
			if err != nil {
				return nil, fmt.Errorf("%s at %s: %w", style.name, units.Size(chartSizes[j]), err)
			}
			points = append(points, plotter.XY{X: float64(chartSizes[j]), Y: s.Median})
		}
		line, marks, err := plotter.NewLinePoints(points)
		if err != nil {
			return nil, err
		}
		line.Color, line.Width, marks.Color, marks.Shape = style.colour, 1.5, style.colour, style.shape
		drawn.Add(line, marks)
		drawn.Legend.Add(style.name, line, marks)
	}

	var sizes, decades plot.ConstantTicks
	for _, size := range chartSizes {
		sizes = append(sizes, plot.Tick{Value: float64(size), Label: units.Size(size)})
	}
	low, high := math.Floor(math.Log10(drawn.Y.Min)), math.Ceil(math.Log10(drawn.Y.Max))
	for power := low; power <= high; power++ {
		decades = append(decades, plot.Tick{Value: math.Pow(10, power), Label: p.label(math.Pow(10, power))})
	}
	drawn.Y.Min, drawn.Y.Max = math.Pow(10, low), math.Pow(10, high)
	drawn.X.Tick.Marker, drawn.Y.Tick.Marker = sizes, decades
	return drawn, nil
}
