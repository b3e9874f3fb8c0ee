// Package fabric chooses among RDMA devices, ports and GIDs.
//
// Each end of a connection takes a [Survey] of its addresses and sends these candidates to the
// other. [Pairs] then gives a short list of paths to probe.
package fabric

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// maxName is the longest device name that the kernel allows.
const maxName = 63

// A Selector names a device, or one port of it.
type Selector struct {
	Device string
	Port   uint8 // 0 is every port
}

func (s Selector) String() string {
	if s.Port == 0 {
		return s.Device
	}
	return fmt.Sprintf("%s:%d", s.Device, s.Port)
}

// ParseSelectors reads a list such as "mlx5_0, mlx5_1:1". A blank list gives nil, which selects
// every device.
func ParseSelectors(list string) ([]Selector, error) {
	var selectors []Selector
	for item := range strings.SplitSeq(list, ",") {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		s, ok := parseSelector(item)
		if !ok {
			return nil, fmt.Errorf("invalid device %q: want NAME or NAME:PORT with a port from 1 to 255, "+
				`separated by commas, as in "mlx5_0" or "mlx5_0:1,mlx5_1:1"`, item)
		}
		if !slices.Contains(selectors, s) {
			selectors = append(selectors, s)
		}
	}
	return selectors, nil
}

func parseSelector(item string) (Selector, bool) {
	name, port, hasPort := strings.Cut(item, ":")
	s := Selector{Device: strings.TrimSpace(name)}
	if hasPort {
		n, err := strconv.ParseUint(strings.TrimSpace(port), 10, 8)
		if err != nil || n == 0 {
			return s, false
		}
		s.Port = uint8(n)
	}
	return s, validName(s.Device)
}

// validName also keeps a peer's control characters out of logs and terminals.
func validName(name string) bool {
	return name != "" && len(name) <= maxName &&
		!strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' || r == '/' })
}

// Select gives the devices of present that are selected, in the order of the selectors. The error,
// if there is none, matches driver.ErrNoDevice.
func Select(present []string, selectors []Selector) ([]string, error) {
	if len(present) == 0 {
		return nil, driver.ErrNoDevice
	}
	if len(selectors) == 0 {
		return present, nil
	}
	var names []string
	for _, s := range selectors {
		if slices.Contains(present, s.Device) && !slices.Contains(names, s.Device) {
			names = append(names, s.Device)
		}
	}
	if names == nil {
		return nil, &unusableError{selectors[0].Device, "is not among this host's devices: " + strings.Join(present, ", ")}
	}
	return names, nil
}

// Selected reports whether the selectors include a port.
func Selected(selectors []Selector, device string, port uint8) bool {
	return len(selectors) == 0 ||
		slices.Contains(selectors, Selector{Device: device}) ||
		slices.Contains(selectors, Selector{Device: device, Port: port})
}

// An unusableError says why one device offers no candidate.
type unusableError struct{ device, reason string }

func (e *unusableError) Error() string {
	return fmt.Sprintf("%v: %s %s", driver.ErrNoDevice, e.device, e.reason)
}

func (e *unusableError) Unwrap() error { return driver.ErrNoDevice }

// UnusableDevice tells package diagnose that devices could be listed, and which one to examine.
func (e *unusableError) UnusableDevice() string { return e.device }
