// Package diagnose finds why a host cannot use RDMA, and the command that mends it.
//
// It reads sysfs and tries the device files. It starts no process and loads no library.
package diagnose

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"strings"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Problem is a fault in a host's set-up.
type Problem struct {
	Cause  string
	Remedy string
	Err    error // what revealed it; nil if it was found by looking
}

func (p *Problem) Error() string {
	text := p.Cause + "; " + p.Remedy
	if p.Err == nil {
		return text
	}
	return text + " (" + p.Err.Error() + ")" // it comes last, since an errno often misleads
}

func (p *Problem) Unwrap() error { return p.Err }

// Explain takes an error from listing or opening real devices, or from choosing among their GIDs,
// and wraps it in a *Problem. An empty list of devices is reported by passing driver.ErrNoDevice.
// An error that the host's state does not explain, or that explains itself, is returned as it is.
func Explain(err error) error { return Host{}.Explain(err) }

// Explain is the package's Explain for this host.
func (h Host) Explain(err error) error {
	_, explained := errors.AsType[*Problem](err)
	_, memlock := errors.AsType[*driver.MemlockError](err)
	_, old := errors.AsType[*driver.OldLibraryError](err)
	if err == nil || explained || memlock || old {
		return err
	}
	problem := h.find(err)
	if problem == nil {
		return err
	}
	problem.Err = err
	return problem
}

// An unusableError comes from a device that could be listed, but offers no address.
type unusableError interface {
	error
	UnusableDevice() string
}

func (h Host) find(err error) *Problem {
	if errors.Is(err, errors.ErrUnsupported) {
		if problem := Build(); problem != nil {
			return problem
		}
	}
	if errors.Is(err, driver.ErrNoLibrary) {
		return h.Library()
	}
	if unusable, ok := errors.AsType[unusableError](err); ok {
		return cmp.Or(h.Access(unusable.UnusableDevice()), h.Ports(unusable.UnusableDevice()))
	}
	if problem := h.Kernel(); problem != nil {
		return problem
	}
	// A container is often given one NIC of several, so a fault in access counts only if it
	// affects the device that the error names, or all of them.
	var denied *Problem
	var reachable string
	for _, device := range h.Devices() {
		problem := h.Access(device)
		switch {
		case problem == nil:
			reachable = device
		case strings.Contains(err.Error(), device):
			return problem
		case denied == nil:
			denied = problem
		}
	}
	switch {
	case reachable == "":
		return denied
	case errors.Is(err, driver.ErrNoDevice):
		return Provider(reachable)
	}
	return nil
}

// Build reports a program that cannot use real devices on any host.
func Build() *Problem {
	switch {
	case runtime.GOOS != "linux":
		return &Problem{Cause: "RDMA needs Linux, and this is " + runtime.GOOS, Remedy: "run it on a Linux host"}
	case !haveCgo:
		return &Problem{
			Cause:  "this program was built without cgo, so it cannot load libibverbs",
			Remedy: `install a C compiler and build it with "CGO_ENABLED=1 go build"`,
		}
	}
	return nil
}

// Library describes a libibverbs that could not be loaded.
func (h Host) Library() *Problem {
	cause := "libibverbs cannot be loaded, and the kernel has no RDMA device either"
	if devices := h.Devices(); len(devices) > 0 {
		cause = fmt.Sprintf("the kernel has %s, but libibverbs cannot be loaded", strings.Join(devices, ", "))
	}
	return &Problem{
		Cause:  cause,
		Remedy: `run "sudo apt install libibverbs1 ibverbs-providers" or "sudo dnf install libibverbs", in the image if this is a container`,
	}
}

// Provider describes a device that the kernel has and libibverbs does not list.
func Provider(device string) *Problem {
	return &Problem{
		Cause:  fmt.Sprintf("the kernel has %s, but libibverbs has no provider for it", device),
		Remedy: `run "sudo apt install ibverbs-providers" or "sudo dnf install libibverbs", in the image if this is a container`,
	}
}
