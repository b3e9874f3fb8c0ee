package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/diagnose"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

const devicesHelp = `Usage: verbena devices [-from IP] [--json]

Devices lists each RDMA device with its limits, its ports and their GID tables, and marks the GID
that each port would offer first. A connection prefers the GID of its own TCP address.

Examples:

  verbena devices
  verbena devices -from 192.0.2.1        the choice for a connection from this address
`

type devicesReport struct {
	Devices []deviceInfo `json:"devices"`
	Reason  string       `json:"reason,omitempty"` // why there are none
}

type deviceInfo struct {
	Name         string     `json:"name"`
	Error        string     `json:"error,omitempty"`
	Firmware     string     `json:"firmware"`
	GUID         string     `json:"guid"`
	NUMANode     int        `json:"numa_node"` // -1 if there is none
	Capabilities []string   `json:"capabilities"`
	Limits       limits     `json:"limits"`
	Ports        []portInfo `json:"ports"`
}

type limits struct {
	QueuePairs  int    `json:"queue_pairs"`
	QueueDepth  int    `json:"queue_depth"`
	SGEs        int    `json:"sges"`
	CQEntries   int    `json:"cq_entries"`
	SRQDepth    int    `json:"srq_depth"`
	Reads       int    `json:"reads"`
	CompVectors int    `json:"completion_vectors"`
	RegionBytes uint64 `json:"region_bytes"`
}

type portInfo struct {
	Port      uint8     `json:"port"`
	State     string    `json:"state"`
	LinkLayer string    `json:"link_layer"`
	Gbps      float64   `json:"gbps"`
	MTU       int       `json:"mtu"`
	MaxMTU    int       `json:"max_mtu"`
	LID       uint16    `json:"lid,omitempty"`
	GIDs      []gidInfo `json:"gids"`
	Unusable  string    `json:"unusable,omitempty"`
}

type gidInfo struct {
	Index     int        `json:"index"`
	GID       driver.GID `json:"gid"`
	Type      string     `json:"type"`
	Interface string     `json:"interface,omitempty"`
	Chosen    bool       `json:"chosen"`
}

func declareDevices(flags *flag.FlagSet) action {
	var from netip.Addr
	flags.Func("from", "choose GIDs for a connection from this `IP` address", func(text string) (err error) {
		if from, err = netip.ParseAddr(strings.Trim(text, " []")); err != nil {
			return errors.New("want an IP address, as in 192.0.2.1 or 2001:db8::1")
		}
		return nil
	})
	return func(_ context.Context, c *console, _ []string) error {
		return c.show(listDevices(ibverbs.Driver{}, diagnose.Host{}, from))
	}
}

func listDevices(drv driver.Driver, host diagnose.Host, from netip.Addr) devicesReport {
	r := devicesReport{Devices: []deviceInfo{}}
	names, err := drv.List()
	if err == nil && len(names) == 0 {
		err = driver.ErrNoDevice
	}
	if err != nil {
		r.Reason = host.Explain(err).Error()
	}
	for _, name := range names {
		info := deviceInfo{Name: name, NUMANode: host.NUMANode(name), Capabilities: []string{}, Ports: []portInfo{}}
		if err := info.query(drv, host, from); err != nil {
			info.Error = host.Explain(err).Error()
		}
		r.Devices = append(r.Devices, info)
	}
	return r
}

func (d *deviceInfo) query(drv driver.Driver, host diagnose.Host, from netip.Addr) (err error) {
	dev, err := drv.Open(d.Name)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	a := dev.Attr()
	d.Firmware, d.GUID = a.Firmware, fmt.Sprintf("%016x", a.GUID)
	if a.Capabilities != 0 {
		d.Capabilities = strings.Split(a.Capabilities.String(), ", ")
	}
	d.Limits = limits{
		a.MaxQP, a.MaxQPDepth, a.MaxSGE, a.MaxCQEntries, a.MaxSRQDepth,
		min(a.MaxReadsIn, a.MaxReadsOut), a.CompVectors, a.MaxMRSize,
	}
	for i := range a.Ports {
		port, err := queryPort(dev, host, uint8(i+1), from)
		if err != nil {
			return err
		}
		d.Ports = append(d.Ports, port)
	}
	return nil
}

func queryPort(dev driver.Device, host diagnose.Host, n uint8, from netip.Addr) (portInfo, error) {
	a, err := dev.Port(n)
	if err != nil {
		return portInfo{}, err
	}
	table, err := dev.GIDs(n)
	if err != nil {
		return portInfo{}, err
	}
	p := portInfo{n, a.State.String(), a.LinkLayer.String(), a.Gbps, a.MTU, a.MaxMTU, a.LID, []gidInfo{}, ""}
	name := dev.Attr().Name
	offered, err := bench.Offers(dev, []fabric.Selector{{Device: name, Port: n}}, from)
	if err != nil {
		p.Unusable = err.Error()
		if problem := cmp.Or(diagnose.Unsupported(dev.Attr()), host.Port(name, n)); problem != nil {
			p.Unusable = problem.Error()
		}
	}
	for _, entry := range table {
		gid := gidInfo{Index: entry.Index, GID: entry.GID, Type: entry.Type.String()}
		gid.Chosen = len(offered) > 0 && offered[0].GIDIndex == entry.Index
		if link, err := net.InterfaceByIndex(entry.IfIndex); err == nil {
			gid.Interface = link.Name
		}
		p.GIDs = append(p.GIDs, gid)
	}
	return p, nil
}

func (r devicesReport) print(w io.Writer, colour bool) {
	if len(r.Devices) == 0 {
		fmt.Fprintf(w, "%s\nVerbena still works here, on shm and tcp.\n", r.Reason)
	}
	for i, d := range r.Devices {
		if i > 0 {
			fmt.Fprintln(w)
		}
		d.print(w, colour)
	}
}

func (d deviceInfo) print(w io.Writer, colour bool) {
	name := bold.paint(d.Name, colour)
	if d.Error != "" {
		fmt.Fprintf(w, "%s: %s\n", name, d.Error)
		return
	}
	node, l := "no NUMA node", d.Limits
	if d.NUMANode >= 0 {
		node = fmt.Sprint("NUMA node ", d.NUMANode)
	}
	fmt.Fprintf(w, "%s: GUID %s, firmware %s, %s\n", name, d.GUID, d.Firmware, node)
	fmt.Fprintf(w, "  queues    %d queue pairs of depth %d, %d SGEs, %d reads in flight\n", l.QueuePairs, l.QueueDepth, l.SGEs, l.Reads)
	fmt.Fprintf(w, "            CQ of %d entries, SRQ of %d, %d completion vectors\n", l.CQEntries, l.SRQDepth, l.CompVectors)
	fmt.Fprintf(w, "  features  %s\n", strings.Join(d.Capabilities, ", "))
	for _, p := range d.Ports {
		facts := []string{p.State, p.LinkLayer, fmt.Sprintf("MTU %d of %d", p.MTU, p.MaxMTU)}
		if p.Gbps > 0 {
			facts = slices.Insert(facts, 2, fmt.Sprintf("%g Gb/s", p.Gbps))
		}
		if p.LID != 0 {
			facts = append(facts, fmt.Sprint("LID ", p.LID))
		}
		fmt.Fprintf(w, "  port %-5d%s\n", p.Port, strings.Join(facts, ", "))
		if p.Unusable != "" {
			fmt.Fprintf(w, "            %s\n", red.paint(p.Unusable, colour))
		}
		for _, g := range p.GIDs {
			line := fmt.Sprintf("    GID %-3d %-26v %-10s %s", g.Index, g.GID.Addr(), g.Type, g.Interface)
			if line = strings.TrimRight(line, " "); g.Chosen {
				line = green.paint(line+"  <- chosen", colour)
			}
			fmt.Fprintln(w, line)
		}
	}
}
