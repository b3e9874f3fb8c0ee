package handshake

import (
	"cmp"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	mathrand "math/rand/v2"
	"net"
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// transports lists the transports, best first. A version 1 peer assumes this order of its three.
var transports = []wire.Transport{wire.SHM, wire.RDMA, wire.TCP}

// A negotiation finds a path that works, from the two hellos.
type negotiation struct {
	conversation *conversation
	backend      Backend
	ours, theirs *wire.Hello
	// rejected holds the first reason against each transport. The best path is tried first, and
	// its failure says the most.
	rejected map[wire.Transport]error
}

// newNegotiation composes this side's hello. A server has the client's by then. A client may not know the
// version yet, which does no harm, since a server of version 1 ignores the fields of later ones.
func newNegotiation(c *conversation, backend Backend, theirs *wire.Hello) *negotiation {
	config := c.config
	hello := &wire.Hello{
		Window: config.Limits.Window, MaxMessage: config.Limits.MaxMessage,
		Host: config.Host.Boot, Network: config.Host.Network, User: config.Host.User, Folder: config.Folder,
		Declines: map[wire.Transport]string{},
	}
	n := &negotiation{conversation: c, backend: backend, ours: hello, rejected: map[wire.Transport]error{}}
	if cmp.Or(c.version, c.greeting().MaxVersion) >= wire.Version2 {
		n.offerFeatures()
		hello.Socket = c.describeSocket()
	}
	var offered []wire.Transport
	for _, transport := range transports {
		var err error
		if !config.allows(transport) {
			err = fmt.Errorf("the transport is set to %s", config.Only)
		} else if transport == wire.RDMA {
			hello.Candidates, err = n.offerCandidates(theirs)
		} else if transport == wire.SHM && theirs != nil && mayMeet(hello, theirs) {
			hello.Meeting, err = backend.Meeting()
		}
		if err != nil {
			n.reject(transport, err)
			hello.Declines[transport] = wire.Reason(err.Error())
			continue
		}
		offered = append(offered, transport)
	}
	if cmp.Or(c.version, c.greeting().MaxVersion) >= wire.Version2 {
		hello.Transports = offered
	}
	return n
}

// offerFeatures leaves out the bare stream if the connection is more than a socket. A wrapper may lack
// half-close or deadlines, or hide the socket that PeerTimeout needs, and TLS fails for good after a deadline.
func (n *negotiation) offerFeatures() {
	c, hello := n.conversation, n.ours
	hello.Features = c.config.Features
	if !isSocket(c.socket) || !c.config.Stream || c.config.TLS != nil {
		hello.Features = slices.DeleteFunc(slices.Clone(hello.Features), func(f wire.Feature) bool { return f == wire.FeatureBareStream })
	}
	if hello.Features.Has(wire.FeatureNativeSHM) || hello.Features.Has(wire.FeatureNativeTCP) {
		hello.Nonce, hello.Start = make([]byte, wire.NonceSize), cmp.Or(c.config.Start, mathrand.Uint32())
		_, _ = rand.Read(hello.Nonce) // never fails
	}
}

func (n *negotiation) offerCandidates(theirs *wire.Hello) ([]fabric.Candidate, error) {
	all, err := n.backend.Candidates(ipOf(n.conversation.socket.LocalAddr()))
	if theirs == nil {
		return fabric.Offer(all, nil), err
	}
	return fabric.Offer(all, theirs.Candidates), err
}

func ipOf(addr net.Addr) netip.Addr {
	if tcp, ok := addr.(*net.TCPAddr); ok {
		return tcp.AddrPort().Addr().Unmap()
	}
	return netip.Addr{}
}

// reject notes a reason against a transport, unless the reason is nil or there is one already.
func (n *negotiation) reject(transport wire.Transport, reason error) {
	n.rejected[transport] = cmp.Or(n.rejected[transport], reason)
}

// run makes attempts until one works.
func (n *negotiation) run(theirs *wire.Hello) (*Result, error) {
	if n.theirs = theirs; n.conversation.version == wire.Version1 {
		theirs.Features = nil
	}
	for _, transport := range transports {
		n.reject(transport, n.obstacle(transport))
	}
	c := n.conversation
	schedule := n.schedule()
	for {
		proposal, err := schedule.next()
		if err != nil {
			return nil, err
		}
		if proposal == nil {
			return nil, n.failure()
		}
		path, attempt, err := n.try(*proposal)
		if err == nil {
			schedule.ended(&path, nil)
			return n.finish(path, attempt)
		}
		if c.broken != nil {
			return nil, c.broken
		}
		if path.Transport == wire.RDMA {
			n.backend.InvalidateCandidates()
			err = fmt.Errorf("from %v to %v: %w", path.Local, path.Remote, err)
		}
		schedule.ended(&path, err)
		n.reject(path.Transport, err)
		if proposal.Last && !path.mayStepDown() {
			_ = c.flush() // the reasons for the failure say more than an error in reporting it would
			return nil, n.failure()
		}
	}
}

// obstacle says why the two hellos rule out a transport.
func (n *negotiation) obstacle(transport wire.Transport) error {
	if !n.theirs.Offers(transport, n.conversation.version) {
		if reason, given := n.theirs.Declines[transport]; given {
			return peerSays(reason)
		}
		return errNotOffered
	}
	switch transport {
	case wire.SHM:
		return separation(n.ours, n.theirs)
	case wire.RDMA:
		reachesPeer := func(c fabric.Candidate) bool { return slices.ContainsFunc(n.theirs.Candidates, c.CanReach) }
		if !slices.ContainsFunc(n.ours.Candidates, reachesPeer) {
			return errNoCommonFabric
		}
	}
	return nil
}

// schedule picks the source of attempts for this side and version.
func (n *negotiation) schedule() schedule {
	c := n.conversation
	switch {
	case c.version == wire.Version1:
		return n.plan(fabric.PairsV1)
	case c.role == client:
		p := &proposer{conversation: c, plan: n.plan(fabric.Pairs)}
		n.reject(wire.RDMA, p.consultHistory(n.ours.Candidates, n.theirs.Candidates))
		return p
	}
	return &follower{conversation: c, ours: n.ours, theirs: n.theirs}
}

// plan lists the attempts on the transports that are not ruled out, best first.
func (n *negotiation) plan(rank func(client, server []fabric.Candidate) []fabric.Pair) *plan {
	ofClient, ofServer := n.ours.Candidates, n.theirs.Candidates
	if n.conversation.role == server {
		ofClient, ofServer = ofServer, ofClient
	}
	var p plan
	for _, transport := range transports {
		switch {
		case n.rejected[transport] != nil:
		case transport == wire.RDMA:
			rails := n.ours.Features.Intersect(n.theirs.Features).Has(wire.FeatureRails) && len(fabric.PortPairs(ofClient, ofServer)) > 1
			for _, pair := range rank(ofClient, ofServer) {
				p.add(wire.Proposal{Transport: transport, Client: pair.Client, Server: pair.Server, Rails: rails})
			}
		default:
			p.add(wire.Proposal{Transport: transport})
		}
	}
	return &p
}

// try makes one attempt. The proposal's indexes must be in range.
func (n *negotiation) try(proposal wire.Proposal) (Path, End, error) {
	c := n.conversation
	path := Path{
		Transport: proposal.Transport,
		Version:   c.version,
		Features:  n.ours.Features.Intersect(n.theirs.Features),
		Peer:      Limits{Window: n.theirs.Window, MaxMessage: n.theirs.MaxMessage},
		Ours:      wire.Attach{Nonce: n.ours.Nonce, Start: n.ours.Start},
		Theirs:    wire.Attach{Nonce: n.theirs.Nonce, Start: n.theirs.Start},
		Meeting:   n.theirs.Meeting,
	}
	if path.native() {
		attempt, err := runNative(c, n.backend, path)
		return path, attempt, err
	}
	// A later client may think a path possible that this server does not. That fails only the attempt.
	refusal := n.obstacle(path.Transport)
	if path.Transport == wire.RDMA {
		local, remote := proposal.Client, proposal.Server
		if c.role == server {
			local, remote = remote, local
		}
		path.Local, path.Remote = n.ours.Candidates[local], n.theirs.Candidates[remote]
		if path.Features.Has(wire.FeatureShortProbe) {
			path.MaxMTU = proposal.MTU
		}
		if proposal.Rails && path.Features.Has(wire.FeatureRails) {
			path.Rails = &Rails{Client: c.role == client, Ours: n.ours.Candidates, Theirs: n.theirs.Candidates}
		}
		if !path.Local.CanReach(path.Remote) {
			refusal = errUnusablePair
		}
	}
	if refusal != nil {
		return path, nil, refuseAttempt(c, refusal)
	}
	attempt, err := runAttempt(c, n.backend, path, proposal.Last)
	return path, attempt, err
}

// finish hands over the socket with the attempt that worked, or else discards the attempt.
func (n *negotiation) finish(path Path, attempt End) (*Result, error) {
	c := n.conversation
	if err := c.handOver(); err != nil {
		attempt.Discard(err)
		return nil, err
	}
	result := &Result{Socket: c.socket, Attempt: attempt, Path: path}
	for _, better := range transports[:slices.Index(transports, path.Transport)] {
		result.PassedOver = append(result.PassedOver, n.rejection(better))
	}
	result.Proxied = n.ours.Socket != "" && n.theirs.Socket != "" && n.ours.Socket != n.theirs.Socket && c.version >= wire.Version2
	if c.config.TLS != nil {
		result.TLS = new(c.conn.(*tls.Conn).ConnectionState())
	}
	if path.Transport == wire.TCP {
		result.Socket = c.conn
	}
	return result, nil
}

func (n *negotiation) rejection(transport wire.Transport) Rejection {
	return Rejection{transport, cmp.Or(n.rejected[transport], errNotProposed)}
}

// failure is the error of a negotiation that has run out of attempts.
func (n *negotiation) failure() error {
	var reasons noTransportError
	for _, transport := range transports {
		if n.conversation.config.allows(transport) {
			reasons = append(reasons, n.rejection(transport))
		}
	}
	return reasons
}
