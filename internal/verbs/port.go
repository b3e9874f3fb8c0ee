package verbs

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Port queries a port, and names the device's range in the error for one that it lacks.
func (d *Device) Port(port uint8) (driver.PortAttr, error) {
	if err := d.enterPort(port); err != nil {
		return driver.PortAttr{}, err
	}
	defer d.Leave()
	return d.context.Port(port)
}

// GIDs queries a port's GID table.
func (d *Device) GIDs(port uint8) ([]driver.GIDEntry, error) {
	if err := d.enterPort(port); err != nil {
		return nil, err
	}
	defer d.Leave()
	return d.context.GIDs(port)
}

func (d *Device) enterPort(port uint8) error {
	if port < 1 || int(port) > d.attr.Ports {
		return fmt.Errorf("device %s has no port %d: its ports are 1 to %d", d.attr.Name, port, d.attr.Ports)
	}
	return d.Enter()
}
