package ibverbs

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A CMChannel is an rdma_cm event channel. Its methods, except Close, are safe from many goroutines.
type CMChannel interface {
	// FD is non-blocking, and readable while Next has something to do. The channel owns it.
	FD() int
	// NewID makes an identifier for a reliable connection, or for a listener.
	NewID() (CMID, error)
	// Next takes and acknowledges one event of an identifier that is open. It never blocks.
	Next() (event CMEvent, ok bool, err error)
	// Close fails with EBUSY while an identifier is open.
	Close() error
}

// A CMID is an rdma_cm identifier. Its methods only start what they name, and an event reports the
// outcome. The caller serialises them.
//
// It never owns a queue pair: the caller moves one of its own through the states that QPAttr
// describes. So any context of the device will do, and not only the one that librdmacm shares
// across the process.
type CMID interface {
	// SetTOS sets the type of service, from which the traffic class and service level follow.
	SetTOS(tos uint8) error
	// Listen binds to local, and returns the address with its port filled in.
	Listen(local netip.AddrPort, backlog int) (netip.AddrPort, error)
	// ResolveAddr finds the device that leads to remote. Local may be the zero value.
	ResolveAddr(local, remote netip.AddrPort, timeout time.Duration) error
	ResolveRoute(timeout time.Duration) error
	// QPAttr gives the attributes for moving to StateInit, StateRTR or StateRTS.
	QPAttr(state driver.QPState) (driver.QPAttr, error)
	Connect(CMParams) error
	// Establish answers CMConnectResponse, once the queue pair is ready.
	Establish() error
	Accept(CMParams) error
	Reject(privateData []byte) error
	Disconnect() error
	// Close also rejects or disconnects, if that is still to do.
	Close() error
}

// CMParams are what one side tells the other about itself. In an event they are from the point of
// view of its reader: ReadsIn is how many reads the peer would issue at once.
type CMParams struct {
	PrivateData []byte
	QP          uint32
	SRQ         bool
	ReadsIn     uint8
	ReadsOut    uint8
	Retries     uint8 // for both sides; an accept cannot set it
	RNRRetries  uint8 // for the other side
}

// A CMRoute says where an identifier leads. Device is empty until it is bound to one.
type CMRoute struct {
	Local, Remote netip.AddrPort
	Device        string
	Port          uint8
}

// A CMEvent is a copy of an rdma_cm event.
type CMEvent struct {
	Type CMEventType
	// Status is a negative error number, or for CMRejected the transport's reason.
	Status int
	ID     CMID
	// Request is the new identifier of a CMConnectRequest, which the reader must close. Route and
	// Params are then the request's.
	Request CMID
	Route   CMRoute
	Params  CMParams
}

// CMEventType is the kind of an rdma_cm event.
type CMEventType uint8

// The events, with the values of their C counterparts.
const (
	CMAddrResolved CMEventType = iota
	CMAddrError
	CMRouteResolved
	CMRouteError
	CMConnectRequest
	CMConnectResponse
	CMConnectError
	CMUnreachable
	CMRejected
	CMEstablished
	CMDisconnected
	CMDeviceRemoval
	_
	_
	CMAddrChange
	CMTimewaitExit
)

func (t CMEventType) String() string {
	names := []string{
		"address resolved", "the address cannot be resolved", "route resolved", "the route cannot be resolved",
		"connection request", "connection response", "connection failed", "the peer does not answer",
		"rejected", "established", "disconnected", "the device was removed", "multicast joined",
		"multicast failed", "the address moved to another device", "time-wait ended",
	}
	if int(t) < len(names) {
		return names[t]
	}
	return fmt.Sprintf("event %d", uint8(t))
}
