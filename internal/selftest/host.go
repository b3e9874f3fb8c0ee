package selftest

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path"
	"runtime"
	"strings"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/diagnose"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// variables are the settings that bear on RDMA. The others may hold the names of users and folders.
var variables = []string{
	"VERBENA_DEVICE", "VERBENA_DISABLE", "VERBENA_GID_INDEX", "VERBENA_PKEY",
	"VERBENA_SERVICE_LEVEL", "VERBENA_SPIN", "VERBENA_TRAFFIC_CLASS",
}

// Local is what each end decides for itself.
type Local struct {
	Driver  driver.Driver
	System  diagnose.Host
	Device  string // the devices that this end may use; the default is $VERBENA_DEVICE, or else all
	Version string // of the program
}

func (l Local) hooks() *hooks.Set { return &hooks.Set{RDMA: l.Driver} }

func (l Local) settings(o order) bench.Settings {
	return bench.Settings{Transport: "rdma", Device: l.Device, TrafficClass: o.TrafficClass, ServiceLevel: o.ServiceLevel, Hooks: l.hooks()}
}

// Check says why this end has no card to test.
func (l Local) Check() error { return bench.CheckSettings(l.settings(order{})) }

// A survey is what one end tells the other about itself.
type survey struct {
	Host     Host
	Names    []string // of the host, which the report leaves out
	Offers   []fabric.Candidate
	Unusable string // why there is no offer
}

func tellHost(s *side) { s.tell(s.survey(s.trial, s.peer.Load().LocalAddr())) }

// survey describes this host. Socket, if not nil, is the address by which the other end knows it.
func (l Local) survey(t *trial, socket net.Addr) survey {
	s := survey{Host: Host{
		Verbena: l.Version, Kernel: l.read("/proc/sys/kernel/osrelease"), System: l.distribution(),
		Platform: runtime.GOOS + "/" + runtime.GOARCH, PageSize: os.Getpagesize(), CPUs: runtime.NumCPU(),
		Settings: map[string]string{}, Cards: []Card{},
	}}
	if name, err := os.Hostname(); err == nil {
		s.Names = []string{name}
	}
	if limit, limited := mem.MemlockLimit(); limited {
		s.Host.Memlock = &limit
	}
	for _, name := range variables {
		if value := os.Getenv(name); value != "" {
			s.Host.Settings[name] = value
		}
	}
	if l.Device != "" {
		s.Host.Settings["VERBENA_DEVICE"] = l.Device
	}

	t.note("reading the settings")
	if err := bench.CheckSettings(bench.Settings{Transport: "tcp", Device: l.Device}); err != nil {
		t.failf("%s", withoutPersonal(err))
	}

	t.note("listing the devices")
	s.Host.Library = ibverbs.Version()
	names, err := l.Driver.List()
	if err == nil && len(names) == 0 {
		err = driver.ErrNoDevice
	}
	if err != nil {
		s.Unusable = l.System.Explain(err).Error()
		return s
	}
	var reasons []string
	for _, name := range names {
		t.note("querying %s", name)
		card, offers := l.describe(name, socket)
		s.Host.Cards, s.Offers = append(s.Host.Cards, card), append(s.Offers, offers...)
		reasons = append(reasons, card.Unusable)
	}
	if s.Offers = fabric.Offer(s.Offers, nil); len(s.Offers) == 0 {
		s.Unusable = strings.Join(reasons, "; ")
	}
	return s
}

// withoutPersonal gives the text of an error about the settings, unless that may name a user or a folder.
func withoutPersonal(err error) string {
	for _, variable := range []string{"VERBENA_SHM_DIR", "VERBENA_SHM_USERS"} {
		if strings.Contains(err.Error(), variable) {
			return variable + ` is invalid, and "verbena doctor" says why`
		}
	}
	return err.Error()
}

func (l Local) read(name ...string) string {
	text, _ := os.ReadFile(l.System.Root + path.Join(name...)) // what cannot be read is left out
	return strings.TrimSpace(string(text))
}

func (l Local) distribution() string {
	for line := range strings.Lines(l.read("/etc/os-release")) {
		if name, ok := strings.CutPrefix(line, "PRETTY_NAME="); ok {
			return strings.Trim(name, "\"\n")
		}
	}
	return ""
}

func (l Local) describe(name string, socket net.Addr) (Card, []fabric.Candidate) {
	card := Card{Name: name, Board: l.read("/sys/class/infiniband", name, "board_id"), Ports: []Port{}}
	offers, err := l.query(&card, socket)
	if err != nil {
		card.Unusable = l.System.Explain(err).Error()
		return card, nil
	}
	return card, offers
}

func (l Local) query(card *Card, socket net.Addr) (_ []fabric.Candidate, err error) {
	dev, err := l.Driver.Open(card.Name)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	a := dev.Attr()
	card.Provider, card.Firmware, card.Part = a.Provider, a.Firmware, fmt.Sprintf("%04x:%04x", a.VendorID, a.PartID)
	card.Capabilities, card.Quirks, card.SRQ = names(a.Capabilities), names(a.Quirks), a.MaxSRQDepth > 0
	for n := range min(a.Ports, 255) {
		if p, err := dev.Port(uint8(n + 1)); err == nil { // offers reports a failure
			card.Ports = append(card.Ports, Port{n + 1, p.State.String(), p.LinkLayer.String(), p.Gbps, p.MTU})
		}
	}
	return l.offers(dev, socket)
}

func (l Local) offers(dev driver.Device, socket net.Addr) ([]fabric.Candidate, error) {
	selectors, err := fabric.ParseSelectors(cmp.Or(l.Device, os.Getenv("VERBENA_DEVICE")))
	if err != nil {
		return nil, err
	}
	if _, err := fabric.Select([]string{dev.Attr().Name}, selectors); err != nil {
		return nil, &diagnose.Problem{
			Cause:  fmt.Sprintf("%s is not among the devices that are set, %v", dev.Attr().Name, selectors),
			Remedy: "name it in -device to test it",
		}
	}
	if problem := diagnose.Unsupported(dev.Attr()); problem != nil {
		return nil, problem
	}
	var local netip.Addr
	if tcp, ok := socket.(*net.TCPAddr); ok {
		local = tcp.AddrPort().Addr()
	}
	return bench.Offers(dev, selectors, local)
}

// names lists the members of a set of bits.
func names[T interface {
	driver.Capability | driver.Quirk
	String() string
}](set T) []string {
	if set == 0 {
		return []string{}
	}
	return strings.Split(set.String(), ", ")
}
