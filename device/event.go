package device

import (
	"github.com/verbena-rdma/verbena/ibv"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

// An Event is an async event, already acknowledged. [ibv.Event] has its fields.
type Event = ibv.Event

// An EventType is the kind of an [Event]. It prints as a description, and its values are those of
// enum ibv_event_type.
type EventType = ibv.EventType

// The events about a queue pair. The first three stop it.
const (
	EventQPFatal            = ibv.EventQPFatal
	EventQPRequestError     = ibv.EventQPRequestError
	EventQPAccessError      = ibv.EventQPAccessError
	EventEstablished        = ibv.EventEstablished
	EventSQDrained          = ibv.EventSQDrained
	EventPathMigrated       = ibv.EventPathMigrated
	EventPathMigrationError = ibv.EventPathMigrationError
	EventLastWQEReached     = ibv.EventLastWQEReached
)

// The events about a completion queue or a shared receive queue. The first two stop it.
const (
	EventCQError  = ibv.EventCQError
	EventSRQError = ibv.EventSRQError
	EventSRQLimit = ibv.EventSRQLimit
)

// The events about a port.
const (
	EventPortActive       = ibv.EventPortActive
	EventPortError        = ibv.EventPortError
	EventLIDChange        = ibv.EventLIDChange
	EventGIDChange        = ibv.EventGIDChange
	EventPKeyChange       = ibv.EventPKeyChange
	EventSMChange         = ibv.EventSMChange
	EventClientReregister = ibv.EventClientReregister
)

// EventDeviceFatal means that the device failed or was removed. It stops every queue.
const EventDeviceFatal = ibv.EventDeviceFatal

// Events returns the channel of the device's async events, which is closed with the device.
//
// Nobody has to read it. It keeps the latest 256 events, and one that stops a queue also fails that
// queue's futures, with an [*EventError].
func (d *Device) Events() <-chan Event { return (*verbs.Device)(d).Events() }
