package bond

import (
	"slices"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// A railSet holds the rails that either end has yet to free, and a record of each pair of ports that was tried.
type railSet struct {
	all []*rail
	// carrier is up, unless the bond is ending.
	carrier  *rail
	records  []*record
	returned bool // a job has come back from a rail

	past          transport.Stats // of the rails that are forgotten
	pastDelivered uint64
	links         atomic.Pointer[[]transport.Link] // for abort, which has no lock
}

func (s *railSet) add(b *Bond, id uint32, local, remote fabric.Candidate) *rail {
	r := &rail{bond: b, id: id, local: local, remote: remote, record: s.recordOf(local, remote), announced: id == firstRail}
	r.courier.rail, r.bindings.rail, r.private.rail, r.receipts.rail, r.record.rail = r, r, r, r, r
	s.all = append(s.all, r)
	return r
}

func (s *railSet) byID(id uint32) *rail {
	if i := slices.IndexFunc(s.all, func(r *rail) bool { return r.id == id }); i >= 0 {
		return s.all[i]
	}
	return nil
}

// publish lets abortLinks reach the rails' main links. One that it has just missed is lost with the carrier.
func (s *railSet) publish() {
	var links []transport.Link
	for _, r := range s.all {
		if r.main.started {
			links = append(links, r.main.parts.Link)
		}
	}
	s.links.Store(&links)
}

func (s *railSet) abortLinks(sign transport.Certainty, cause error) {
	for _, link := range *s.links.Load() {
		link.Abort(sign, cause)
	}
}

// nextCarrier prefers a rail that is answering, and then the fastest. Both ends thus tend to choose the same.
func (s *railSet) nextCarrier() (best *rail) {
	for _, r := range s.all {
		if r.state == railUp && (best == nil || best.doubtful() && !r.doubtful() || best.doubtful() == r.doubtful() && r.gbps > best.gbps) {
			best = r
		}
	}
	return best
}

func (r *rail) doubtful() bool { return r.portDown != nil || r.pinged }

func (s *railSet) takeBack(j *job) {
	b := j.rail.bond
	j.unassign()
	s.returned = true
	b.bulk.reconsider()
}

// releaseStranded frees the jobs of which no byte can land any more, and forgets the rails that both ends have freed.
func (s *railSet) releaseStranded() {
	for i := 0; i < len(s.all); i++ {
		r := s.all[i]
		if r.state != railFreed || r.bond.stopping.Load() {
			continue
		}
		r.courier.stranded = slices.DeleteFunc(r.courier.stranded, func(j *job) bool {
			fenced := j.reads() || r.peerFreed
			if fenced {
				j.landed()
				s.returned = true
				r.bond.bulk.reconsider()
			}
			return fenced
		})
		if r.peerFreed {
			s.forget(r)
			r.bond.opener.plan()
			i--
		}
	}
}

func (s *railSet) forget(r *rail) {
	s.all = slices.DeleteFunc(s.all, func(other *rail) bool { return other == r })
	r.addStats(&s.past, &s.pastDelivered)
	if r.record.bytes += r.bytes(); r.record.rail == r {
		r.record.rail = nil
	}
	s.publish()
}

func (s *railSet) allFreed() bool {
	return !slices.ContainsFunc(s.all, func(r *rail) bool { return r.state != railFreed })
}

func (s *railSet) stats() (stats transport.Stats, delivered uint64) {
	stats, delivered = s.past, s.pastDelivered
	for _, r := range s.all {
		r.addStats(&stats, &delivered)
	}
	return stats, delivered
}

func (r *rail) addStats(sum *transport.Stats, delivered *uint64) {
	r.eachLane(func(l *lane) {
		stats := l.parts.Link.Stats()
		sum.Doorbells += stats.Doorbells
		sum.BytesCopied += stats.BytesCopied
		sum.BytesRead += stats.BytesRead
		sum.BytesWritten += stats.BytesWritten
		if r.state < railLost {
			sum.InFlight += stats.InFlight
			sum.Unsent += stats.Unsent
		}
		*delivered += l.parts.Link.Delivered()
	})
}

func (r *rail) bytes() uint64 {
	var stats transport.Stats
	var delivered uint64
	r.addStats(&stats, &delivered)
	return delivered + stats.BytesRead + stats.BytesWritten
}
