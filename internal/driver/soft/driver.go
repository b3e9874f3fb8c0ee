package soft

import (
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Name is the name of the one soft device.
const Name = "soft0"

// Options configure a context. The zero value suits production.
type Options struct {
	// NoListen leaves out the Unix socket, so that no other context can open a shared-memory link
	// to this one.
	NoListen bool
	// Faults, if not nil, lets a test make the context misbehave.
	Faults *Faults
}

// Driver is the driver of the soft device.
type Driver struct{ Options }

// List names the device, unless a fault has removed it.
func (d Driver) List() ([]string, error) {
	if errPlatform != nil {
		return nil, errPlatform
	}
	if d.Faults != nil && d.Faults.current().removed {
		return nil, nil
	}
	return []string{Name}, nil
}

// Open opens a context, which is a *Device.
func (d Driver) Open(name string) (driver.Device, error) {
	if name != Name {
		return nil, fmt.Errorf("open device %q: the soft device is %q: %w", name, Name, syscall.ENODEV)
	}
	dev, err := Open(d.Options)
	if err != nil {
		return nil, err
	}
	return dev, nil
}

// VendorLinkEnded is the vendor code of a request that failed with StatusRetriesExceeded because
// the peer's context is gone, and not because it is silent.
const VendorLinkEnded = 1
