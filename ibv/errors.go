package ibv

import (
	"fmt"
	"syscall"
)

// A MemlockError reports that the limit on locked memory refused a region or a queue.
type MemlockError struct {
	Limit  uint64 // RLIMIT_MEMLOCK, in bytes
	Wanted uint64 // bytes that the refused call would have added; an estimate for a queue
}

func (e *MemlockError) Error() string {
	return fmt.Sprintf("cannot lock %d more bytes of memory under a memlock limit of %d bytes; "+
		"raise it with \"ulimit -l unlimited\", LimitMEMLOCK=infinity in a systemd unit, "+
		"or \"--ulimit memlock=-1\" for a container", e.Wanted, e.Limit)
}

// Unwrap returns ENOMEM.
func (e *MemlockError) Unwrap() error { return syscall.ENOMEM }

// A CompletionError reports a failed work request.
type CompletionError struct {
	Op     Op
	Status Status
	Vendor uint32 // the device's own code
	// Cause is, for a flushed request, the failure that stopped its queue pair, if that is known.
	Cause error
}

func (e *CompletionError) Error() string {
	text := fmt.Sprintf("%v failed: %v (status %d, vendor code %#x)", e.Op, e.Status, uint8(e.Status), e.Vendor)
	if e.Cause != nil {
		text += ", after: " + e.Cause.Error()
	}
	return text
}

// Unwrap returns the cause of a flush, and ETIMEDOUT for a peer that does not answer.
func (e *CompletionError) Unwrap() error {
	if e.Status == StatusRetriesExceeded {
		return syscall.ETIMEDOUT
	}
	return e.Cause
}

// An EventError reports the async event that ended an object.
type EventError struct {
	Device string
	Type   EventType
}

func (e *EventError) Error() string { return fmt.Sprintf("device %s: %v", e.Device, e.Type) }
