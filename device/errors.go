package device

import "github.com/verbena-rdma/verbena/internal/driver"

var (
	// ErrNoDevice is matched by the error for a device that is missing or unusable.
	ErrNoDevice = driver.ErrNoDevice
	// ErrNoLibrary is matched by the error for a libibverbs or librdmacm that cannot be loaded.
	ErrNoLibrary = driver.ErrNoLibrary
)

// A MemlockError reports that the limit on locked memory refused a region or a queue. Its fields
// are the Limit and the bytes Wanted, and its text says how to raise the limit. It matches
// syscall.ENOMEM.
type MemlockError = driver.MemlockError

// An EventError reports the async event that ended a queue or a device. Its fields are the name of
// the Device and the event's Type.
type EventError = driver.EventError
