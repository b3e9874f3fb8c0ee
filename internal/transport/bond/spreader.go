package bond

// A spreader gives bulk jobs to rails, and reports them in the order in which they came.
type spreader struct {
	bond *Bond
	jobs queue[*job] // that have not been reported
	// unassigned is a place in jobs before which none is free.
	unassigned     int
	added, retired uint64
}

func (s *spreader) add(j *job) {
	s.jobs.push(j)
	s.added++
	if j.op.Route.Spread {
		s.bond.opener.wantAll()
	}
}

// reconsider is called when a job may have become free again.
func (s *spreader) reconsider() { s.unassigned = 0 }

func (s *spreader) assign() {
	for ; s.unassigned < s.jobs.len(); s.unassigned++ {
		j := s.jobs.at(s.unassigned)
		if j.state != free {
			continue
		}
		r, possible := s.choose(j)
		switch {
		case r != nil:
			r.courier.take(j)
		case possible:
			return
		default:
			j.fail(j.refusal)
			s.bond.rails.carrier.ping() // its completion leads to retire
		}
	}
}

// choose prefers a rail that has the job's key, since asking for one costs a round trip and a bind. It returns
// nil if the job has to wait, or if no rail is possible.
func (s *spreader) choose(j *job) (best *rail, possible bool) {
	if p := j.pin; p != nil && p.rail.state == railUp {
		return p.rail, true
	}
	j.unassign()
	if r := s.bond.rails.byID(j.op.Route.Rail); !j.op.Route.Spread && r != nil && r.state == railUp && !j.refused(r) {
		return r, true
	}
	fastest := 0.0
	for _, r := range s.bond.rails.all {
		if r.state == railUp && !j.refused(r) {
			fastest = max(fastest, r.gbps)
		}
	}
	bestKeyed, bestWait := false, 0.0
	for _, r := range s.bond.rails.all {
		if r.state != railUp || j.refused(r) || r.gbps*slowRatio < fastest || !s.hasRoom(r) {
			continue
		}
		keyed, wait := r.courier.expectsKey(j), float64(r.courier.bytes+j.size)/r.gbps
		if best == nil || keyed && !bestKeyed || keyed == bestKeyed && wait < bestWait {
			best, bestKeyed, bestWait = r, keyed, wait
		}
	}
	return best, fastest > 0
}

func (s *spreader) hasRoom(r *rail) bool {
	if r == s.bond.rails.carrier {
		return r.courier.slices < r.slicing.InFlight
	}
	return r.courier.slices < spareSlices*r.slicing.InFlight
}

func (s *spreader) retire() {
	for s.jobs.len() > 0 && s.jobs.at(0).state == done {
		s.retired++
		s.unassigned = max(s.unassigned-1, 0)
		s.jobs.pop().report(s.bond)
	}
}

func (s *spreader) abandon(cause error) {
	for s.jobs.len() > 0 {
		if j := s.jobs.at(0); j.state != done {
			j.fail(cause)
		}
		s.retire()
	}
}

func (s *spreader) shrink() { s.jobs.shrink() }
