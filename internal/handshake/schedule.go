package handshake

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// An MTU steps down to what a standard Ethernet frame holds, and then once more for tunnels.
const ethernetMTU, leastMTU = 1024, 512

// A schedule says which attempt comes next. In version 1 each side follows its own plan, and the
// two plans are equal. From version 2 on, the client is a proposer and the server a follower.
type schedule interface {
	// next returns nil if no attempt is left. An error ends the handshake.
	next() (*wire.Proposal, error)
	// ended gives the outcome of the attempt that next named.
	ended(path *Path, failure error)
}

// A plan is a list of attempts that this side has worked out.
type plan struct{ remaining []wire.Proposal }

func (p *plan) add(proposal wire.Proposal) { p.remaining = append(p.remaining, proposal) }

func (p *plan) next() (*wire.Proposal, error) {
	if len(p.remaining) == 0 {
		return nil, nil
	}
	proposal := p.remaining[0]
	p.remaining = p.remaining[1:]
	proposal.Last = len(p.remaining) == 0
	return &proposal, nil
}

func (p *plan) ended(*Path, error) {}

// A proposer names each attempt of its plan to the server. It waits for no answer, so a proposal
// costs no round trip.
type proposer struct {
	conversation *conversation
	plan         *plan
	made         int // proposals
	latest       wire.Proposal
	began        time.Time
}

// consultHistory gives the plan the MTUs that are known, and takes out the paths that are resting. It returns
// the reason if no RDMA path is left then. Where nothing else is left, they stay.
func (p *proposer) consultHistory(ours, theirs []fabric.Candidate) (reason error) {
	var kept []wire.Proposal
	for _, proposal := range p.plan.remaining {
		var resting error
		if proposal.Transport == wire.RDMA {
			proposal.MTU, resting = p.conversation.config.History.advice(routeOf(ours[proposal.Client], theirs[proposal.Server]))
		}
		if reason = cmp.Or(reason, resting); resting == nil {
			kept = append(kept, proposal)
		}
	}
	has := func(t wire.Transport) bool {
		return slices.ContainsFunc(kept, func(p wire.Proposal) bool { return p.Transport == t })
	}
	if has(wire.RDMA) || has(wire.TCP) {
		p.plan.remaining = kept
	}
	if has(wire.RDMA) || !has(wire.TCP) {
		return nil
	}
	return reason
}

// ended tries a path again with a lower MTU if it has lost only full packets, and otherwise adds to the history.
func (p *proposer) ended(path *Path, failure error) {
	history, route := p.conversation.config.History, routeOf(path.Local, path.Remote)
	switch {
	case path.Transport != wire.RDMA:
	case failure == nil:
		history.worked(route, path.MaxMTU)
	case errors.Is(failure, wire.ErrFullPacketsLost) && path.mayStepDown() && p.made+len(p.plan.remaining) < wire.MaxAttempts:
		p.latest.MTU = min(path.MTU()/2, ethernetMTU)
		p.plan.remaining = slices.Insert(p.plan.remaining, 0, p.latest)
	case time.Since(p.began) >= slowFailure:
		history.failed(route, failure)
	}
}

func (p *proposer) next() (*wire.Proposal, error) {
	proposal, err := p.plan.next()
	if proposal == nil {
		// The reasons for the failure say more than an error in reporting it would.
		_ = p.conversation.write(wire.Step{Failure: "no transport is left to try"})
		return nil, err
	}
	p.made, p.latest, p.began = p.made+1, *proposal, time.Now()
	return proposal, p.conversation.queue(wire.Step{Proposal: proposal})
}

// A follower reads the client's proposals, and checks them against the hellos.
type follower struct {
	conversation *conversation
	ours, theirs *wire.Hello
	tried        []wire.Proposal
}

func (f *follower) next() (*wire.Proposal, error) {
	step, err := f.conversation.read()
	switch {
	case err != nil:
		return nil, err
	case step.Failure != "":
		return nil, nil
	case step.Proposal == nil:
		return nil, wire.Violation("its handshake lacks a proposal")
	}
	// The identity of an attempt leaves out the fields that do not change its path.
	identity := wire.Proposal{Transport: step.Proposal.Transport}
	if identity.Transport == wire.RDMA {
		identity.Client, identity.Server, identity.MTU = step.Proposal.Client, step.Proposal.Server, step.Proposal.MTU
	}
	if err := f.check(identity); err != nil {
		return nil, err
	}
	f.tried = append(f.tried, identity)
	return step.Proposal, nil
}

func (f *follower) ended(*Path, error) {}

func (f *follower) check(p wire.Proposal) error {
	inRange := p.Client >= 0 && p.Client < len(f.theirs.Candidates) && p.Server >= 0 && p.Server < len(f.ours.Candidates)
	switch {
	case len(f.tried) == wire.MaxAttempts:
		return wire.Violation(fmt.Sprintf("it proposed more than %d attempts", wire.MaxAttempts))
	case !f.ours.Offers(p.Transport, f.conversation.version):
		return wire.Violation(fmt.Sprintf("it proposed the transport %.32q, which was not offered", p.Transport))
	case p.Transport == wire.RDMA && !inRange:
		return wire.Violation(fmt.Sprintf("it proposed the RDMA addresses %d and %d, which were not offered", p.Client, p.Server))
	case p.MTU != 0 && !fabric.ValidMTU(p.MTU):
		return wire.Violation(fmt.Sprintf("it proposed an MTU of %d", p.MTU))
	case slices.Contains(f.tried, p):
		return wire.Violation(fmt.Sprintf("it proposed the same attempt on %s twice", p.Transport))
	}
	return nil
}
