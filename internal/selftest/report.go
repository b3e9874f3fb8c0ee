package selftest

import (
	"fmt"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Report is what a run found. It holds no address and no host name, and its JSON form is stable.
type Report struct {
	Passed       bool          `json:"passed"`
	OneHost      bool          `json:"one_host"`
	Client       *Host         `json:"client,omitempty"`
	Server       *Host         `json:"server,omitempty"`
	Route        *Route        `json:"route,omitempty"`
	Checks       []Result      `json:"checks"`
	Measurements []Measurement `json:"measurements"`
}

// A Host is the hardware and software of one end.
type Host struct {
	Verbena  string            `json:"verbena"`
	Platform string            `json:"platform"`
	System   string            `json:"system"`
	Kernel   string            `json:"kernel"`
	Library  string            `json:"library"` // the file of libibverbs; empty if it does not load
	PageSize int               `json:"page_size"`
	CPUs     int               `json:"cpus"`
	Memlock  *uint64           `json:"memlock_limit,omitempty"`
	Settings map[string]string `json:"settings"`
	Cards    []Card            `json:"cards"`
}

func (h *Host) card(name string) Card {
	if i := slices.IndexFunc(h.Cards, func(c Card) bool { return c.Name == name }); i >= 0 {
		return h.Cards[i]
	}
	return Card{Name: name}
}

// A Card is an RDMA device.
type Card struct {
	Name         string   `json:"name"`
	Provider     string   `json:"provider"`
	Part         string   `json:"part"` // the ids of its vendor and model
	Board        string   `json:"board,omitempty"`
	Firmware     string   `json:"firmware"`
	Capabilities []string `json:"capabilities"`
	Quirks       []string `json:"quirks"`
	SRQ          bool     `json:"srq"`
	Ports        []Port   `json:"ports"`
	Unusable     string   `json:"unusable,omitempty"` // why it takes no part
}

// A Port is one of a card's.
type Port struct {
	Port      int     `json:"port"`
	State     string  `json:"state"`
	LinkLayer string  `json:"link_layer"`
	Gbps      float64 `json:"gbps"`
	MTU       int     `json:"mtu"`
}

// A Route names the ports of the verbs checks and the measurements.
type Route struct {
	Client string `json:"client"` // as in "mlx5_0:1"
	Server string `json:"server"`
	Link   string `json:"link"` // as in "RoCE v2 on IPv4"
	MTU    int    `json:"mtu"`
}

func describeRoute(r route) Route {
	link := r.Client.LinkLayer.String()
	if addr := r.Client.GID.Addr(); r.Client.LinkLayer == driver.LinkEthernet {
		family := "IPv6"
		if addr.Is4() {
			family = "IPv4"
		}
		if addr.IsLinkLocalUnicast() {
			family = "link-local " + family
		}
		link = fmt.Sprintf("%v on %s", r.Client.GIDType, family)
	}
	return Route{
		fmt.Sprintf("%s:%d", r.Client.Device, r.Client.Port), fmt.Sprintf("%s:%d", r.Server.Device, r.Server.Port),
		link, min(r.Client.MTU, r.Server.MTU),
	}
}

func (r Route) String() string {
	return fmt.Sprintf("%s to %s, %s, MTU %d", r.Client, r.Server, r.Link, r.MTU)
}

// A Status is how a check ended.
type Status string

// The statuses. The last three fail a run.
const (
	Passed     Status = "ok"
	Skipped    Status = "skip"
	Warned     Status = "warn" // perftest failed
	Failed     Status = "fail"
	TimedOut   Status = "timeout"
	Unfinished Status = "unfinished"
)

// A Result is the outcome of one check.
type Result struct {
	Check   string        `json:"check"`
	Status  Status        `json:"status"`
	Elapsed time.Duration `json:"elapsed_ns"`
	Detail  string        `json:"detail,omitempty"`
}

// Faults names the checks that fail the run.
func (r Report) Faults() (checks []string) {
	for _, c := range r.Checks {
		if c.Status == Failed || c.Status == TimedOut || c.Status == Unfinished {
			checks = append(checks, c.Check)
		}
	}
	return checks
}
