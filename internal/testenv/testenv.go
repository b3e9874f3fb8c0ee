// Package testenv reads the variables with which a test suite is run again on lesser NICs.
package testenv

import (
	"fmt"
	"os"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

// Family is the one that VERBENA_TEST_FAMILY names, or nil. A suite then runs only on NICs that play it.
// Family panics if there is no such family.
func Family() *soft.Family {
	name := os.Getenv("VERBENA_TEST_FAMILY")
	for _, family := range soft.Families {
		if family.Name == name {
			return &family
		}
	}
	if name != "" {
		panic(fmt.Sprintf("VERBENA_TEST_FAMILY: there is no family %q", name))
	}
	return nil
}

// NewNIC returns the switchboard of a soft device that plays Family, if there is one. It keeps its atomic
// operations in any family, since tests use those to see the order of others.
func NewNIC() *soft.Faults {
	faults := new(soft.Faults)
	if family := Family(); family != nil {
		faults.Describe(func(m *soft.Model) {
			family.Play(m)
			m.Attr.Capabilities |= driver.CapAtomics
		})
	}
	return faults
}

// NIC describes the device that NewNIC plays.
func NIC() driver.DeviceAttr {
	device, err := soft.Open(soft.Options{NoListen: true, Faults: NewNIC()})
	if err != nil {
		panic(err)
	}
	defer device.Close()
	return device.Attr()
}

// OwnReceives reports whether Family gives each connection receives of its own.
func OwnReceives() bool {
	return NIC().MaxSRQDepth == 0 || NIC().Quirks.Has(driver.QuirkLosesSRQReceives)
}

var endpoints atomic.Uint32

// Disable gives the Config.Disable of a test's next endpoint: own, and also VERBENA_TEST_DISABLE. With
// VERBENA_TEST_ONE_END=1 only every second endpoint gets that, so that the two ends of a connection differ.
func Disable(own string) string {
	if os.Getenv("VERBENA_TEST_ONE_END") == "1" && endpoints.Add(1)%2 == 0 {
		return own
	}
	if more := os.Getenv("VERBENA_TEST_DISABLE"); more != "" {
		return own + "," + more
	}
	return own
}
