package device

import (
	"github.com/verbena-rdma/verbena/ibv"
	"github.com/verbena-rdma/verbena/internal/driver"
)

var (
	// ErrNoDevice is matched by the error for a device that is missing or unusable.
	ErrNoDevice = driver.ErrNoDevice
	// ErrNoLibrary is matched by the error for a libibverbs or librdmacm that cannot be loaded.
	ErrNoLibrary = driver.ErrNoLibrary
)

// A MemlockError reports that the limit on locked memory refused a region or a queue. Its text
// says how to raise the limit, and it matches syscall.ENOMEM. [ibv.MemlockError] has its fields.
type MemlockError = ibv.MemlockError

// An EventError reports the async event that ended a queue or a device. [ibv.EventError] has its fields.
type EventError = ibv.EventError
