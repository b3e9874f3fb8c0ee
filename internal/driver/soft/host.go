package soft

import (
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Host is the driver of several soft devices, each with faults of its own. Any of them reaches any
// other, on any Host.
type Host []*Faults

// NewHost names the devices soft0, soft1 and so on.
func NewHost(devices ...*Faults) Host {
	for i, faults := range devices {
		faults.Describe(func(m *Model) { m.Attr.Name = deviceName(i) })
	}
	return devices
}

func deviceName(i int) string { return fmt.Sprintf("soft%d", i) }

// List names the devices that no fault has removed.
func (h Host) List() (names []string, err error) {
	for i, faults := range h {
		if !faults.current().removed {
			names = append(names, deviceName(i))
		}
	}
	return names, errPlatform
}

// Open opens a context, which is a *Device.
func (h Host) Open(name string) (driver.Device, error) {
	for i, faults := range h {
		if name == deviceName(i) {
			return Driver{Options{Faults: faults}}.Open(Name)
		}
	}
	return nil, fmt.Errorf("open device %q: %w", name, syscall.ENODEV)
}
