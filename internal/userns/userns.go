// Package userns tells whether this process is in a user namespace.
package userns

import (
	"os"
	"strings"
)

// Inside reports whether this process's capabilities are only those of a container. It gives
// ifUnknown where there is no /proc to ask.
func Inside(ifUnknown bool) bool {
	mapping, err := os.ReadFile("/proc/self/uid_map")
	if err != nil {
		return ifUnknown
	}
	return strings.Join(strings.Fields(string(mapping)), " ") != "0 0 4294967295"
}
