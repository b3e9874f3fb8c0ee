package cq

import (
	"github.com/verbena-rdma/verbena/ibv"
	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Completion describes a request that succeeded.
type Completion struct {
	// Length is the number of bytes transferred. That of a received datagram includes its 40-byte
	// routing header.
	Length int
	// Value is what a compare-and-swap or a fetch-and-add found at its target.
	Value uint64
	// QP is the number of the local queue pair, which tells apart those that share a receive queue.
	QP uint32

	// Imm is the immediate that a receive came with, in host order, if HasImm is set.
	Imm    uint32
	HasImm bool
	// Written means that a write with an immediate used up the receive: Length bytes went to the
	// write's target, and none to the receive's buffer.
	Written bool
	// Invalidated is the key of the window that the received message ended, or 0.
	Invalidated uint32

	// From is the sender of a datagram.
	From Source
}

// A Source is the sender of a datagram.
type Source struct {
	QP           uint32
	LID          uint16
	ServiceLevel uint8
	PathBits     uint8
	// Global means that the routing header before the payload is valid.
	Global bool
}

// describe fills in a zero Completion, or returns the request's error.
func (c *Completion) describe(result *completion.Result) error {
	if result.Err != nil {
		return result.Err
	}
	wc := &result.WC
	c.Length, c.Value, c.QP = max(int(wc.Length), result.Bytes), result.Value, wc.QP
	if wc.Op < driver.WCRecv {
		return nil
	}
	c.Written = wc.Op == driver.WCRecvWriteImm
	c.From = Source{wc.SourceQP, wc.SourceLID, wc.ServiceLevel, wc.PathBits, wc.Flags&driver.WCHasGRH != 0}
	if wc.Flags&driver.WCHasImm != 0 {
		c.Imm, c.HasImm = wc.Imm, true
	} else if wc.Flags&driver.WCHasInvalidated != 0 {
		c.Invalidated = wc.Imm
	}
	return nil
}

// An Error reports a request that the device failed. [ibv.CompletionError] has its fields.
type Error = ibv.CompletionError

// An Op is the operation that an [Error] is about. Its constants are those of [ibv.Op].
type Op = ibv.Op

// A Status says why a request failed. The values are those of enum ibv_wc_status.
type Status = ibv.Status

// The statuses that a program can cause or has to expect. [ibv.Status] has them all.
const (
	// LocalLength means that a message was longer than the receive's buffer.
	LocalLength = ibv.StatusLocalLength
	// LocalProtection means that a local buffer lacks the rights for the request.
	LocalProtection = ibv.StatusLocalProtection
	// Flushed means that the queue pair stopped before the request was done.
	Flushed = ibv.StatusFlushed
	// RemoteInvalidRequest means that the peer's receive was too short, or its queue pair does not
	// allow the operation.
	RemoteInvalidRequest = ibv.StatusRemoteInvalidRequest
	// RemoteAccess means that the peer refused the key, the range or the kind of access.
	RemoteAccess = ibv.StatusRemoteAccess
	// RemoteOperation means that the peer could not carry out a valid request.
	RemoteOperation = ibv.StatusRemoteOperation
	// RetriesExceeded means that the peer does not answer.
	RetriesExceeded = ibv.StatusRetriesExceeded
	// RNRRetriesExceeded means that the peer had no receive posted.
	RNRRetriesExceeded = ibv.StatusRNRRetriesExceeded
)
