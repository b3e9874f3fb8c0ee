package selftest

import (
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

// A side is one end of a check that two run together.
type side struct {
	*trial
	Local
	order
	serving bool
	next    netip.AddrPort // where the server may listen
	skipped string         // why the check turned out not to apply
}

// openPort opens this end's card on the order's route, and swaps addresses with the other end. The order
// only chooses among the addresses that this end offers.
func (s *side) openPort() (dev driver.Device, ours, theirs fabric.Candidate) {
	named := s.Route.Client
	if s.serving {
		named = s.Route.Server
	}
	s.note("opening %.64q", named.Device)
	dev, err := s.Driver.Open(named.Device)
	s.own(dev, err)
	offers, err := s.offers(dev, s.peer.Load().LocalAddr())
	s.must(err)
	i := slices.IndexFunc(offers, func(c fabric.Candidate) bool { return c.SamePort(named) && c.GIDIndex == named.GIDIndex })
	if i < 0 {
		s.failf("this end does not offer GID %d of port %d", named.GIDIndex, named.Port)
	}
	theirs = swap(s.trial, offers[i])
	s.must(theirs.Validate())
	return dev, offers[i], theirs
}

// path gives what a channel would use between two addresses.
func (s *side) path(ours, theirs fabric.Candidate) (path driver.Address, pkeyIndex uint16) {
	pkeyIndex, err := fabric.PKeyIndex(ours, theirs)
	s.must(err)
	trafficClass, serviceLevel := s.settings(s.order).Marks()
	return fabric.Address(ours, theirs, trafficClass, serviceLevel), pkeyIndex
}

// seeds gives the seed of this end's payload number n, and of the other's, which differs.
func (s *side) seeds(n int) (ours, theirs int) {
	if s.serving {
		return 2*n + 1, 2*n + 2
	}
	return 2*n + 2, 2*n + 1
}

// A check is a script that both ends run. Most are symmetric, so each card plays every part.
type check struct {
	name  string
	run   func(*side)
	needs driver.Capability
	srq   bool // whether it needs a shared receive queue
}

// connectCheck is tried on one route after another, and chooses that of the other verbs checks.
var connectCheck = check{name: "verbs/connect", run: onVerbs(checkFirstSend)}

var verbsChecks = []check{
	{name: "verbs/sends", run: onVerbs(checkSends)},
	{name: "verbs/inline", run: onVerbs(checkInline)},
	{name: "verbs/batches", run: onVerbs(checkBatches)},
	{name: "verbs/extended", run: onVerbs(checkExtended), needs: driver.CapExtendedQP},
	{name: "verbs/late-receive", run: onVerbs(checkLateReceive)},
	{name: "verbs/writes", run: onVerbs(checkWrites)},
	{name: "verbs/reads", run: onVerbs(checkReads)},
	{name: "verbs/atomics", run: onVerbs(checkAtomics), needs: driver.CapAtomics},
	{name: "verbs/windows", run: onVerbs(checkWindows), needs: driver.CapWindows},
	{name: "verbs/window-bounds", run: onVerbs(checkWindowBounds), needs: driver.CapWindows | driver.CapWindowBounds},
	{name: "verbs/srq", run: onVerbs(checkSRQ), srq: true},
	{name: "verbs/events", run: onVerbs(checkEvents)},
	{name: "verbs/errors", run: onVerbs(checkErrors)},
	{name: "verbs/flushes", run: onVerbs(checkFlushes)},
}

var channelChecks = []check{
	{name: "channel/messages", run: onChannel(checkMessages)},
	{name: "channel/batches", run: onChannel(checkMessageBatches)},
	{name: "channel/streams", run: onChannel(checkStreams)},
	{name: "channel/grants", run: onChannel(checkGrants)},
	{name: "channel/blocks", run: onChannel(checkBlocks)},
	{name: "channel/rpc", run: onChannel(checkRPC)},
	{name: "channel/connections", run: onChannel(checkConnections)},
	{name: "channel/close", run: onChannel(checkClose)},
}

// The checks that describe the two hosts.
const (
	clientSetUp = "setup/client"
	serverSetUp = "setup/server"
)

// served lists all that a client can ask of a server.
func served() []check {
	all := slices.Concat([]check{{name: serverSetUp, run: tellHost}, connectCheck}, verbsChecks, channelChecks)
	for _, w := range workloads {
		all = append(all, check{name: w.perftestName(), run: w.servePerftest})
	}
	return all
}
