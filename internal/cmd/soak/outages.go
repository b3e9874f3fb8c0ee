package main

import (
	"math/rand/v2"
	"slices"
	"time"
)

// calm is how long after an outage its effects may last: a request waits for its retry, and a list of devices is
// kept for a second.
const calm = 1200 * time.Millisecond

// outages is the supervisor's schedule for the played NICs. It goes round three phases:
//
//	steady --some NICs fail--> out --they are healed--> settling --calm has passed--> steady
type outages struct {
	random    *rand.Rand
	due       time.Time // of the next phase
	faults    []fault
	unsettled bool // out or settling
	injected  int
}

// endure is sleep, while outages come and go.
func (s *supervisor) endure(d time.Duration) (ok bool) {
	end := time.Now().Add(d)
	for s.NICs > 0 && s.outages.due.Before(end) && time.Now().Before(end) && s.sleep(time.Until(s.outages.due)) {
		s.nextPhase()
	}
	return s.sleep(time.Until(end))
}

func (s *supervisor) nextPhase() {
	o, lasts := &s.outages, time.Duration(0)
	switch {
	case len(o.faults) > 0:
		o.faults, lasts = nil, calm
	case o.unsettled:
		o.unsettled = false
	default:
		o.faults = s.chooseFaults()
		o.unsettled, o.injected = len(o.faults) > 0, o.injected+len(o.faults)
		if o.unsettled {
			lasts = time.Duration(o.random.Int64N(2 * int64(s.Outage)))
		}
	}
	s.askAll(verbMeet)
	o.due = time.Now().Add(max(lasts, 50*time.Millisecond))
}

// heal ends an outage early, so that growth is measured with every NIC in place.
func (s *supervisor) heal() {
	if len(s.outages.faults) > 0 {
		s.nextPhase()
	}
}

// chooseFaults takes fewer NICs than a process has, so that any two processes keep a pair, and only as many as
// leave each open connection a rail. The workers then dial nothing until the next verbMeet.
func (s *supervisor) chooseFaults() (faults []fault) {
	random := s.outages.random
	for range 1 + random.IntN(s.NICs-1) {
		f := fault{pick(random, s.workers...).last.Self.Worker, random.IntN(s.NICs), pick(random, linkCut, portDown, deviceRemoved)}
		if !slices.ContainsFunc(faults, func(other fault) bool { return other.Worker == f.Worker && other.NIC == f.NIC }) {
			faults = append(faults, f)
		}
	}
	s.tellAll(command{Verb: verbHold, Faults: faults})
	for _, p := range s.workers {
		faults = faults[:min(len(faults), p.last.Survives)]
	}
	return faults
}
