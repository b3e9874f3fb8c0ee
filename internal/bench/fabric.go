package bench

import (
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

// number reads a variable that channel.Open accepts. One that it refuses counts as unset.
func number(variable string, bits int) (n uint64, set bool) {
	text, base := strings.ToLower(strings.TrimSpace(os.Getenv(variable))), 10
	if digits, hex := strings.CutPrefix(text, "0x"); hex {
		text, base = digits, 16
	}
	n, err := strconv.ParseUint(text, base, bits)
	if err != nil {
		return 0, false
	}
	return n, true
}

// Marks gives the traffic class and service level of an endpoint with these settings, in this environment.
func (s Settings) Marks() (trafficClass, serviceLevel uint8) {
	if n, set := number("VERBENA_TRAFFIC_CLASS", 8); set && s.TrafficClass == 0 {
		s.TrafficClass = uint8(n)
	}
	if n, set := number("VERBENA_SERVICE_LEVEL", 4); set && s.ServiceLevel == 0 {
		s.ServiceLevel = uint8(n)
	}
	return s.TrafficClass, s.ServiceLevel
}

// Offers is fabric.Candidates as an endpoint has it, within the GID index and the partition that
// the environment sets.
func Offers(dev driver.Device, selectors []fabric.Selector, local netip.Addr) ([]fabric.Candidate, error) {
	var only fabric.Restriction
	if n, set := number("VERBENA_GID_INDEX", 8); set {
		only.GIDIndex = new(int(n))
	}
	if n, set := number("VERBENA_PKEY", 16); set {
		only.PKey = uint16(n)
	}
	return fabric.NewSurvey(oneDevice{dev}, only, func(err error) error { return err }).Candidates(selectors, local)
}

type oneDevice struct{ driver.Device }

func (d oneDevice) List() ([]string, error) { return []string{d.Attr().Name}, nil }

func (d oneDevice) Borrow(string) (driver.Device, func(), error) { return d.Device, func() {}, nil }
