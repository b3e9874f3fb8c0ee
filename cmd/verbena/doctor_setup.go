package main

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/diagnose"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/units"
)

// usualMemlock is the kernel's default limit, within which an endpoint starts.
const usualMemlock = 8 << 20

// checkSetUp gives the ports that are fit for a transfer.
func (d *doctor) checkSetUp() (usable []fabric.Selector) {
	selectors, err := fabric.ParseSelectors(cmp.Or(d.settings.Device, os.Getenv("VERBENA_DEVICE")))
	if err != nil {
		d.fault("settings", err, "correct VERBENA_DEVICE, or unset it")
		return nil
	}
	if problem := diagnose.Build(); problem != nil {
		d.fault("build", problem, "")
		return nil
	}
	listed, listErr := d.driver.List()
	haveLibrary := !errors.Is(listErr, driver.ErrNoLibrary)
	if haveLibrary {
		d.pass("library", "libibverbs loads")
	} else if old, ok := errors.AsType[*driver.OldLibraryError](listErr); ok {
		cause, remedy := splitRemedy(old)
		d.Findings = append(d.Findings, finding{"library", failed, "refused: " + cause, remedy})
	} else {
		problem := d.host.Library()
		problem.Cause += fmt.Sprintf(" (%v)", listErr) // it may be there, and damaged
		d.fault("library", problem, "")
	}
	if problem := d.host.Kernel(); problem != nil {
		d.fault("kernel", problem, "")
		return nil
	}
	d.pass("kernel", "has %s, and ib_uverbs is loaded", strings.Join(d.host.Devices(), ", "))
	names, err := fabric.Select(d.host.Devices(), selectors)
	if err != nil {
		d.fault("settings", err, "name one of them in VERBENA_DEVICE or -device, or unset it")
		return nil
	}

	first := len(d.Findings)
	for _, name := range names {
		if problem := d.host.Access(name); problem != nil {
			d.fault("permission", problem, "")
			continue
		}
		d.pass("permission", "the file of %s opens", name)
		switch {
		case !haveLibrary:
		case listErr != nil:
			d.fault("provider", d.host.Explain(listErr), `see what "ibv_devices" and "dmesg" say`)
		case !slices.Contains(listed, name):
			d.fault("provider", diagnose.Provider(name), "")
		default:
			usable = append(usable, d.checkDevice(name, selectors)...)
		}
	}
	if len(usable) > 0 {
		d.excuse(first, warned) // a spare port or card does no harm
	}
	d.checkMemlock(memlockLimit())
	return usable
}

func (d *doctor) checkDevice(name string, selectors []fabric.Selector) (usable []fabric.Selector) {
	dev, err := d.driver.Open(name)
	if err != nil {
		d.fault("provider", d.host.Explain(err), fmt.Sprintf(`see what "ibv_devinfo -d %s" and "dmesg" say`, name))
		return nil
	}
	defer dev.Close()
	d.pass("provider", "libibverbs opens %s", name)
	if problem := diagnose.Unsupported(dev.Attr()); problem != nil {
		d.fault("card", problem, "")
		return nil
	}
	for i := range dev.Attr().Ports {
		port := fabric.Selector{Device: name, Port: uint8(i + 1)}
		if fabric.Selected(selectors, name, port.Port) && d.checkPort(dev, port) {
			usable = append(usable, port)
		}
	}
	return usable
}

func (d *doctor) checkPort(dev driver.Device, port fabric.Selector) (usable bool) {
	if problem := d.host.Port(port.Device, port.Port); problem != nil {
		d.fault("port", problem, "")
		return false
	}
	d.pass("port", "port %d of %s is active", port.Port, port.Device)
	addAddress := fmt.Sprintf(`run "sudo ip addr add ADDRESS/PREFIX dev %s"`, d.host.Interface(port.Device, port.Port))
	offered, err := bench.Offers(dev, []fabric.Selector{port}, netip.Addr{})
	switch {
	case err != nil && os.Getenv("VERBENA_GID_INDEX")+os.Getenv("VERBENA_PKEY") != "":
		d.fault("GID", err, `compare VERBENA_GID_INDEX and VERBENA_PKEY with what "verbena devices" lists, or unset them`)
	case err != nil:
		d.fault("GID", err, addAddress)
	case offered[0].LinkLayer == driver.LinkEthernet && offered[0].GID.Addr().IsLinkLocalUnicast():
		detail := fmt.Sprintf("the best is link-local, and crosses no router: %v", offered[0])
		d.Findings = append(d.Findings, finding{"GID", warned, detail, addAddress})
	default:
		d.pass("GID", "%v", offered[0])
	}
	return err == nil
}

func (d *doctor) checkMemlock(limit uint64, limited bool) {
	if !limited {
		d.pass("memlock", "locked memory is not limited")
		return
	}
	f := finding{Check: "memlock", Status: warned, Detail: "the memlock limit of " + units.Size(int(limit))}
	_, f.Remedy = splitRemedy(&driver.MemlockError{Limit: limit})
	if limit < usualMemlock {
		f.Status = failed
		f.Detail += " is below the usual 8MiB, and queues count against it as well as buffers"
	} else {
		f.Detail += " is enough to start, but bounds the buffers and connections of each process"
	}
	d.Findings = append(d.Findings, f)
}

// splitRemedy parts an error whose text ends with its remedy.
func splitRemedy(err error) (cause, remedy string) {
	cause, remedy, _ = strings.Cut(err.Error(), "; ")
	return cause, remedy
}
