//go:build !linux

package soft

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
)

var errPlatform = fmt.Errorf("the soft device needs Linux: %w", errors.ErrUnsupported)

// A Device is an open context. There is none on this system.
type Device struct{ driver.Device }

// Open fails.
func Open(Options) (*Device, error) { return nil, errPlatform }

// A Stream is a link over a stream socket.
type Stream struct{}

// NewStream returns a link that cannot start.
func (*Device) NewStream() *Stream { return new(Stream) }

// GID is zero.
func (*Stream) GID() driver.GID { return driver.GID{} }

// Start fails.
func (*Stream) Start(int) error { return errPlatform }

// Err says that the system is not supported.
func (*Stream) Err() error { return errPlatform }

// Trickled is 0.
func (*Stream) Trickled() uint64 { return 0 }

// Close does nothing.
func (*Stream) Close() error { return nil }
