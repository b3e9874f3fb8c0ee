package device

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

// An Event is an async event, already acknowledged. It has a Type and, as that requires, the Port,
// the number of a queue pair (QP), or the Tag of a completion queue or shared receive queue.
type Event = driver.Event

// An EventType is the kind of an [Event]. It prints as a description, and its values are those of
// enum ibv_event_type.
type EventType = driver.EventType

// The events about a queue pair. The first three stop it.
const (
	EventQPFatal            = driver.EventQPFatal
	EventQPRequestError     = driver.EventQPRequestError
	EventQPAccessError      = driver.EventQPAccessError
	EventEstablished        = driver.EventEstablished
	EventSQDrained          = driver.EventSQDrained
	EventPathMigrated       = driver.EventPathMigrated
	EventPathMigrationError = driver.EventPathMigrationError
	EventLastWQEReached     = driver.EventLastWQEReached
)

// The events about a completion queue or a shared receive queue. The first two stop it.
const (
	EventCQError  = driver.EventCQError
	EventSRQError = driver.EventSRQError
	EventSRQLimit = driver.EventSRQLimit
)

// The events about a port.
const (
	EventPortActive       = driver.EventPortActive
	EventPortError        = driver.EventPortError
	EventLIDChange        = driver.EventLIDChange
	EventGIDChange        = driver.EventGIDChange
	EventPKeyChange       = driver.EventPKeyChange
	EventSMChange         = driver.EventSMChange
	EventClientReregister = driver.EventClientReregister
)

// EventDeviceFatal means that the device failed or was removed. It stops every queue.
const EventDeviceFatal = driver.EventDeviceFatal

// Events returns the channel of the device's async events, which is closed with the device.
//
// Nobody has to read it. It keeps the latest 256 events, and one that stops a queue also fails that
// queue's futures, with an [*EventError].
func (d *Device) Events() <-chan Event { return (*verbs.Device)(d).Events() }
