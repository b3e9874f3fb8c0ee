package bond

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/fabric"
)

// A RailStatus describes a pair of ports that a connection uses, or has tried.
type RailStatus struct {
	Local, Remote fabric.Candidate
	Up, Carrier   bool
	// Cause says why the rail is not up. It is nil during the first attempt.
	Cause error
	// Bytes counts the payload that this end has sent, read or written there, less that of packs.
	Bytes uint64
}

// A record outlasts the rails on one pair of ports.
type record struct {
	local, remote fabric.Candidate
	rail          *rail // the latest, until it is forgotten
	cause         error
	bytes         uint64 // of the rails that are forgotten
	everUp        bool

	failures  int // in a row
	restUntil time.Time
}

func (s *railSet) findRecord(local, remote fabric.Candidate) *record {
	for _, record := range s.records {
		if record.local.SamePort(local) && record.remote.SamePort(remote) {
			return record
		}
	}
	return nil
}

func (s *railSet) recordOf(local, remote fabric.Candidate) *record {
	found := s.findRecord(local, remote)
	if found == nil {
		found = &record{local: local, remote: remote}
		s.records = append(s.records, found)
	}
	return found
}

func (c *record) status() RailStatus {
	status := RailStatus{Local: c.local, Remote: c.remote, Cause: c.cause, Bytes: c.bytes}
	if r := c.rail; r != nil {
		status.Bytes += r.bytes()
		status.Up = r.state == railUp
		status.Carrier = status.Up && r == r.bond.rails.carrier
	}
	return status
}

// Status describes each pair of ports in the order in which they were first tried. It takes the send lock.
func (b *Bond) Status() (rails []RailStatus) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, record := range b.rails.records {
		rails = append(rails, record.status())
	}
	return rails
}
