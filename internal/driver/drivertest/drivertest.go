// Package drivertest is the conformance suite that every driver passes.
//
// No case is skipped for any device. Where devices differ, a driver.Capability, a driver.Quirk or a
// Trait names the difference and changes what the case expects.
package drivertest

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Target is a device under test.
type Target struct {
	// Open opens a new context, which the suite closes. Each case opens two, and uses port 1.
	Open func(t *testing.T) driver.Device
	// Link, if set, gives two contexts the way to each other. By default each is reached at the
	// first GID of its port that is not link-local, or else at the first.
	Link func(t *testing.T, a, b driver.Device) (toB, toA driver.Address)
	// Group, if set, prepares a multicast group that the context can receive, and returns its GID.
	Group func(t *testing.T, member driver.Device) driver.GID
	// Traits are the ways in which the device departs from the suite's defaults.
	Traits Trait
}

// A Trait is a difference between devices that no program can query, and none should depend on.
type Trait uint32

// The traits.
const (
	// FreesSendSlotsEarly means that a send slot is free once its request is done, and not only
	// once a later completion is polled.
	FreesSendSlotsEarly Trait = 1 << iota
	// DropsCompletionsOfResetQP means that resetting or destroying a queue pair takes its
	// completions out of the CQ.
	DropsCompletionsOfResetQP
	// NoLastWQEEvent means that a failed queue pair on an SRQ raises no EventLastWQEReached.
	NoLastWQEEvent
	// FlushesLateReceivesOnModify means that a receive posted to a failed queue pair is flushed
	// only by another move to the error state.
	FlushesLateReceivesOnModify
	// DetailsReceiveErrors means that a receive fails with a length error if it is too short, and
	// the send with a remote invalid request; or with a protection error if it cannot be written.
	// Otherwise all of these are operation errors.
	DetailsReceiveErrors
	// ReportsLocalErrorsAsFlushes means that a request with a bad local range, or a bad bind,
	// completes as flushed.
	ReportsLocalErrorsAsFlushes
	// ReportsBadKeyAsOperationError means that a send with a bad local key fails with an
	// operation error, in place of a protection error.
	ReportsBadKeyAsOperationError
	// HasUnreportedSlots means that a queue can hold more requests than the size granted.
	HasUnreportedSlots
	// DropsOversizedDatagrams means that sending a datagram larger than the MTU succeeds, and sends
	// nothing, in place of failing with a local length error.
	DropsOversizedDatagrams
)

type testCase struct {
	name string
	run  func(*pair)
}

// Run runs the whole suite. The cases that post sends run once for each way of posting that the
// device has.
func Run(t *testing.T, target Target) {
	run := func(t *testing.T, extended bool, groups ...[]testCase) {
		for _, cases := range groups {
			for _, c := range cases {
				t.Run(c.name, func(t *testing.T) { c.run(newPair(t, target, extended)) })
			}
		}
	}
	t.Run("objects", func(t *testing.T) { run(t, false, objectCases, eventCases) })
	probe := target.Open(t)
	hasExtended := probe.Attr().Capabilities.Has(driver.CapExtendedQP)
	if err := probe.Close(); err != nil {
		t.Fatal(err)
	}
	posting := [][]testCase{messageCases, remoteCases, windowCases, failureCases, limitCases, datagramCases}
	t.Run("classic", func(t *testing.T) { run(t, false, posting...) })
	if hasExtended {
		t.Run("extended", func(t *testing.T) { run(t, true, posting...) })
	}
}
