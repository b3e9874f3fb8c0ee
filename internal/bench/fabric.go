package bench

import (
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

// Marks gives the traffic class and service level of an endpoint with these settings, in this environment.
func (s Settings) Marks() (trafficClass, serviceLevel uint8) {
	read, _ := fabric.Settings{TrafficClass: s.TrafficClass, ServiceLevel: s.ServiceLevel}.FromEnvironment() // channel.Open reports it
	return read.TrafficClass, read.ServiceLevel
}

// Offers is fabric.Candidates as an endpoint has it, within the GID index and the partition that
// the environment sets.
func Offers(dev driver.Device, selectors []fabric.Selector, local netip.Addr) ([]fabric.Candidate, error) {
	read, _ := fabric.Settings{}.FromEnvironment() // channel.Open reports it
	return fabric.NewSurvey(oneDevice{dev}, read.Restriction, func(err error) error { return err }).Candidates(selectors, local)
}

type oneDevice struct{ driver.Device }

func (d oneDevice) List() ([]string, error) { return []string{d.Attr().Name}, nil }

func (d oneDevice) Borrow(string) (driver.Device, func(), error) { return d.Device, func() {}, nil }
