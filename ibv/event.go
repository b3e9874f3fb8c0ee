package ibv

import (
	"github.com/verbena-rdma/verbena/internal/names"
)

// An Event is an async event. Of its other fields, only the one that its type concerns is set.
type Event struct {
	Type EventType
	Port uint8
	QP   uint32 // its number
	Tag  uint32 // of a CQ or an SRQ
}

// EventType is the kind of an async event.
type EventType uint8

// The async events.
const (
	EventCQError EventType = iota
	EventQPFatal
	EventQPRequestError
	EventQPAccessError
	EventEstablished
	EventSQDrained
	EventPathMigrated
	EventPathMigrationError
	EventDeviceFatal
	EventPortActive
	EventPortError
	EventLIDChange
	EventPKeyChange
	EventSMChange
	EventSRQError
	EventSRQLimit
	EventLastWQEReached
	EventClientReregister
	EventGIDChange
)

func (t EventType) String() string {
	return names.OfValue(t, []string{
		"completion queue overrun", "fatal queue pair error", "invalid request from the peer",
		"access violation by the peer", "communication established", "send queue drained",
		"path migrated", "path migration failed", "device failed or was removed", "port active",
		"port down", "LID changed", "P_Key table changed", "subnet manager changed",
		"shared receive queue error", "shared receive queue limit reached", "last request reached",
		"client reregistration", "GID table changed",
	})
}
