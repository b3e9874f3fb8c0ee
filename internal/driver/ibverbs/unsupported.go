//go:build !linux || !cgo

package ibverbs

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func unsupported() error {
	if runtime.GOOS != "linux" {
		return fmt.Errorf("RDMA devices need Linux, not %s: %w", runtime.GOOS, errors.ErrUnsupported)
	}
	return fmt.Errorf("RDMA devices need cgo, and this program was built with CGO_ENABLED=0: %w",
		errors.ErrUnsupported)
}

// List fails.
func (Driver) List() ([]string, error) { return nil, unsupported() }

// Open fails.
func (Driver) Open(string) (driver.Device, error) { return nil, unsupported() }

// Version is empty, since no library can be loaded.
func Version() string { return "" }

// OpenCM fails.
func OpenCM() (CMChannel, error) { return nil, unsupported() }
