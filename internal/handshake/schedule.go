package handshake

import (
	"fmt"
	"slices"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// A schedule says which attempt comes next. In version 1 each side follows its own plan, and the
// two plans are equal. From version 2 on, the client is a proposer and the server a follower.
type schedule interface {
	// next returns nil if no attempt is left. An error ends the handshake.
	next() (*wire.Proposal, error)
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

// A proposer names each attempt of its plan to the server. It waits for no answer, so a proposal
// costs no round trip.
type proposer struct {
	conversation *conversation
	plan         *plan
}

func (p *proposer) next() (*wire.Proposal, error) {
	proposal, err := p.plan.next()
	if proposal == nil {
		// The reasons for the failure say more than an error in reporting it would.
		_ = p.conversation.write(wire.Step{Failure: "no transport is left to try"})
		return nil, err
	}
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
		identity.Client, identity.Server = step.Proposal.Client, step.Proposal.Server
	}
	if err := f.check(identity); err != nil {
		return nil, err
	}
	f.tried = append(f.tried, identity)
	return step.Proposal, nil
}

func (f *follower) check(p wire.Proposal) error {
	inRange := p.Client >= 0 && p.Client < len(f.theirs.Candidates) && p.Server >= 0 && p.Server < len(f.ours.Candidates)
	switch {
	case len(f.tried) == wire.MaxAttempts:
		return wire.Violation(fmt.Sprintf("it proposed more than %d attempts", wire.MaxAttempts))
	case !f.ours.Offers(p.Transport, f.conversation.version):
		return wire.Violation(fmt.Sprintf("it proposed the transport %.32q, which was not offered", p.Transport))
	case p.Transport == wire.RDMA && !inRange:
		return wire.Violation(fmt.Sprintf("it proposed the RDMA addresses %d and %d, which were not offered", p.Client, p.Server))
	case slices.Contains(f.tried, p):
		return wire.Violation(fmt.Sprintf("it proposed the same attempt on %s twice", p.Transport))
	}
	return nil
}
