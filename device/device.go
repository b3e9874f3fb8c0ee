package device

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/diagnose"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/verbs"
	"github.com/verbena-rdma/verbena/reactor"
)

// Soft is the name of the soft device.
const Soft = soft.Name

// A Device is an open device with one protection domain; open it again for another. Its methods
// are safe from many goroutines.
type Device verbs.Device

// Config says how to open a device. The nil and the zero Config work.
type Config struct {
	// Name is a name from List, or Soft. If it is empty, Open takes the first real device that
	// can be used and, failing that, the soft device. A named device is never replaced.
	Name string
	// NoFallback makes Open fail where it would take the soft device for want of a real one.
	NoFallback bool
	// Reactor handles the device's events, and must stay open as long as the device. By default
	// the device runs one of its own.
	Reactor *reactor.Reactor
}

// List names the host's real devices. The error matches [ErrNoLibrary] if libibverbs is missing,
// and errors.ErrUnsupported in a build without cgo or for another system than Linux.
func List() ([]string, error) {
	names, err := ibverbs.Driver{}.List()
	if err != nil {
		return nil, diagnose.Explain(err)
	}
	return names, nil
}

// Open opens a device. On other systems than Linux the error matches errors.ErrUnsupported.
func Open(config *Config) (*Device, error) {
	if config == nil {
		config = new(Config)
	}
	var context driver.Device
	var fallback, err error
	switch config.Name {
	case Soft:
		context, err = soft.Driver{}.Open(Soft)
	case "":
		if context, err = openUsable(ibverbs.Driver{}); err != nil && !config.NoFallback {
			fallback = err
			context, err = soft.Driver{}.Open(Soft)
		}
	default:
		if context, err = (ibverbs.Driver{}).Open(config.Name); err != nil {
			err = fmt.Errorf("open device %q: %w", config.Name, diagnose.Explain(err))
		}
	}
	if err != nil {
		return nil, err
	}
	d, err := verbs.Own(context, config.Reactor)
	if err != nil {
		return nil, err
	}
	d.SetFallback(fallback)
	return (*Device)(d), nil
}

// openUsable opens the first device that has an active port with an address.
func openUsable(cards driver.Driver) (driver.Device, error) {
	names, reasons := cards.List()
	if reasons == nil && len(names) == 0 {
		reasons = ErrNoDevice
	}
	for _, name := range names {
		context, err := cards.Open(name)
		if err == nil {
			if _, err = fabric.Candidates(context, nil, netip.Addr{}); err == nil {
				return context, nil
			}
			err = errors.Join(err, context.Close())
		}
		reasons = errors.Join(reasons, err)
	}
	return nil, diagnose.Explain(reasons)
}

// Fallback says why Open took the soft device although none was named. It is otherwise nil.
func (d *Device) Fallback() error { return (*verbs.Device)(d).Fallback() }

// Info describes the device.
func (d *Device) Info() Info { return infoOf((*verbs.Device)(d).Attr()) }

// Port queries a port afresh. Ports count from 1.
func (d *Device) Port(port uint8) (Port, error) {
	attr, err := (*verbs.Device)(d).Port(port)
	return portOf(attr), err
}

// GIDs queries the occupied entries of a port's GID table afresh.
func (d *Device) GIDs(port uint8) ([]GIDEntry, error) {
	table, err := (*verbs.Device)(d).GIDs(port)
	var entries []GIDEntry
	for _, entry := range table {
		entries = append(entries, GIDEntry(entry))
	}
	return entries, err
}

// Close closes every queue pair, queue, pool and region of the device, in an order that works, and
// then the device. Futures in flight fail, and buffers that are held stay readable. It is safe to
// call twice.
func (d *Device) Close() error { return (*verbs.Device)(d).Close() }
