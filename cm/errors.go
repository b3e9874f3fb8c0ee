package cm

import (
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
)

// The most bytes of private data that each step can carry.
const (
	MaxConnectData = 56
	MaxAcceptData  = 196
	MaxRejectData  = 148
)

// ErrDisconnected says that one side ended the connection. The kernel does that for a process that
// exits or is killed, so it does not show that the peer finished its work.
var ErrDisconnected = errors.New("disconnected")

var (
	errManagerClosed  = fmt.Errorf("connection manager: %w", net.ErrClosed)
	errListenerClosed = fmt.Errorf("listener: %w", net.ErrClosed)
	errConnClosed     = fmt.Errorf("connection: %w", net.ErrClosed)
)

// The usual reasons in a [RejectError].
const (
	ReasonNoListener = 8
	ReasonRefused    = 28 // by Reject, by Close, or because too many requests were waiting
)

// A RejectError reports that the peer turned the connection down. It matches syscall.ECONNREFUSED.
type RejectError struct {
	// Reason is a reject code of the InfiniBand standard.
	Reason int
	// PrivateData is what the peer gave to Reject, padded with zeros.
	PrivateData []byte
}

func (e *RejectError) Error() string {
	switch e.Reason {
	case ReasonNoListener:
		return "connection refused: nobody listens on that port"
	case ReasonRefused:
		return "connection refused by the peer"
	}
	return fmt.Sprintf("connection refused with reject code %d", e.Reason)
}

// Unwrap returns syscall.ECONNREFUSED.
func (e *RejectError) Unwrap() error { return syscall.ECONNREFUSED }

func checkData(data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("%d bytes of private data exceed the limit of %d: %w", len(data), limit, syscall.EMSGSIZE)
	}
	return nil
}

// endOf gives the error with which an event ends its connection, or nil if it does not.
func endOf(event ibverbs.CMEvent) error {
	switch event.Type {
	case ibverbs.CMDisconnected:
		if event.Status < 0 { // the kernel gave up waiting for the peer's answer
			return fmt.Errorf("%w, unconfirmed: %w", ErrDisconnected, syscall.Errno(-event.Status))
		}
		return ErrDisconnected
	case ibverbs.CMRejected:
		return &RejectError{Reason: event.Status, PrivateData: event.Params.PrivateData}
	case ibverbs.CMDeviceRemoval:
		return &device.EventError{Device: event.Route.Device, Type: device.EventDeviceFatal}
	case ibverbs.CMAddrError, ibverbs.CMRouteError, ibverbs.CMConnectError, ibverbs.CMUnreachable:
		if event.Status >= 0 {
			return fmt.Errorf("%v (status %d)", event.Type, event.Status)
		}
		return fmt.Errorf("%v: %w", event.Type, explain(syscall.Errno(-event.Status)))
	}
	return nil
}

// explain spells out the kernel's answer for an address that belongs to no device.
func explain(err error) error {
	if errors.Is(err, syscall.ENODEV) {
		return fmt.Errorf("%w on the network interface for this address: %w", device.ErrNoDevice, err)
	}
	return err
}

// explainCredentials spells out the kernel's answer to a thread whose credentials are not those that
// opened the manager.
func explainCredentials(err error) error {
	if errors.Is(err, syscall.EACCES) {
		return fmt.Errorf("%w; if this process has changed its user or groups, start it with them instead", err)
	}
	return err
}
