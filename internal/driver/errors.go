package driver

import "errors"

var (
	// ErrNoDevice means that no usable RDMA device was found.
	ErrNoDevice = errors.New("no usable RDMA device")
	// ErrNoLibrary means that libibverbs or librdmacm could not be loaded.
	ErrNoLibrary = errors.New("RDMA library not found")
	// ErrDoorbell means that requests entered the queue but the device could not be told.
	ErrDoorbell = errors.New("doorbell failed")
)
