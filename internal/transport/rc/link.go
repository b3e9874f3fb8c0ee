package rc

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	mathrand "math/rand/v2"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/hardware"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Path is one way to reach a peer.
type Path struct {
	Transport     wire.Transport
	Local, Remote fabric.Candidate // of a NIC
	// Stream says that the link carries a byte stream, whose writes must not wait for later ones.
	Stream bool
	// BareFrames says that both ends have wire.FeatureBareFrames.
	BareFrames bool
	// FrameCredit and ShortProbe say that both ends have the features of those names. The second is only for a NIC.
	FrameCredit, ShortProbe bool
	// MaxMTU, unless it is 0, is what the path has been found to pass.
	MaxMTU int
	// Numbered says that the peer counts the protocol's frames, so that the link may add none of those itself.
	Numbered bool
	// SendLock, unless it is nil, is shared with the connection's other links.
	SendLock *sync.Mutex
	// PortChanged, unless it is nil, is told under the poll lock when the local port goes down, and with a
	// nil cause when it is back.
	PortChanged func(cause error)
}

func (p *Path) mtu() int { return min(p.Local.MTU, p.Remote.MTU, cmp.Or(p.MaxMTU, math.MaxInt)) }

// A Link is one connection's queue pair. The handshake takes it through these steps:
//
//	NewLink -> Start -> Connect -> Probe -> TakeSocket
//
// From Start on, any sign of failure, or the handler's own Abort, stops it and begins its teardown.
// That is the only way in which a link ends.
type Link struct {
	context *deviceContext
	path    Path
	id      uint32
	source  sourceAddress
	mtu     int
	attach  wire.Attach
	handler transport.Handler

	sendQueue sendQueue
	remote    remoteAccess
	own       *ownReceives // nil with a shared receive queue
	inflow    inflow
	probe     probe
	failure   failure
	lastWQE   hardware.LastWQE

	// setup keeps the teardown from freeing what the handshake is still connecting.
	setup     sync.Mutex
	qp        driver.QP // nil once destroyed
	connected bool
	fenced    bool // the queue pair was destroyed
	lifeline  lifeline
}

// NewLink makes a queue pair for a path. The caller must call Start.
func (s *Shard) NewLink(path Path) (*Link, error) {
	name := soft.Name
	if path.Transport == wire.RDMA {
		name = path.Local.Device
	}
	c, err := s.acquire(path.Transport, name)
	if err != nil {
		return nil, err
	}
	l := &Link{context: c, path: path, id: c.lastID.Add(1), lastWQE: hardware.NewLastWQE()}
	err = l.createQueuePair()
	if path.Transport == wire.RDMA && (errors.Is(err, mem.ErrExhausted) || errors.Is(err, syscall.ENOMEM)) {
		s.owner.FreeIdle()
		err = l.createQueuePair()
	}
	if err != nil {
		c.release()
		return nil, err
	}
	s.owner.links.Add(1)
	l.assemble()
	return l, nil
}

func (l *Link) createQueuePair() (err error) {
	c := l.context
	if err := c.init(l.path.Local); err != nil {
		return err
	}
	if err := l.findSource(); err != nil {
		return err
	}
	config := driver.QPConfig{
		Type: driver.RC, SendCQ: c.queue.CQ(), RecvCQ: c.queue.CQ(),
		Caps: driver.QPCaps{SendDepth: c.sizes.sendDepth, SendSGE: min(sendSGEs, c.attr.MaxSGE), Inline: c.sizes.inline},
	}
	if c.slots != nil {
		config.SRQ = c.slots.srq
	} else {
		config.Caps.RecvDepth, config.Caps.RecvSGE = c.sizes.ownDepth, 1
	}
	if l.qp, err = c.inline.CreateQP(c.memory.domain.PD(), config); err != nil {
		return fmt.Errorf("create queue pair: %w", err)
	}
	if c.stock == nil {
		return nil
	}
	l.own = &ownReceives{
		queue: &l.sendQueue, failure: &l.failure, qp: l.qp, id: l.id, credited: l.path.FrameCredit, flushed: make(chan struct{}, 1),
	}
	if err := c.stock.join(l.own); err != nil {
		return errors.Join(c.shard.owner.explainPinning(c.transport, err), l.qp.Close())
	}
	return nil
}

func (l *Link) findSource() error {
	c := l.context
	if local := l.path.Local; c.transport == wire.RDMA {
		l.source, l.mtu = sourceAddress{local.Port, local.LID, local.GIDIndex, local.GID}, l.path.mtu()
		return nil
	}
	port, err := c.device.Port(1)
	if err != nil {
		return err
	}
	table, err := c.device.GIDs(1)
	if err != nil {
		return err
	}
	if len(table) == 0 || port.State != driver.PortActive {
		return fmt.Errorf("device %s has its port %v, with %d GIDs: %w", c.name, port.State, len(table), syscall.ENETDOWN)
	}
	l.source, l.mtu = sourceAddress{1, port.LID, table[0].Index, table[0].GID}, port.MTU
	return nil
}

// assemble joins the link's parts to each other and to the device context.
func (l *Link) assemble() {
	c, has := l.context, l.context.attr.Capabilities
	l.attach = wire.Attach{
		GID: l.source.gid, QP: l.qp.Num(), PSN: mathrand.Uint32N(1 << 24), Conn: l.id,
		Start: cmp.Or(c.shard.owner.config.Hooks.Start, mathrand.Uint32()), Nonce: make([]byte, wire.NonceSize),
		Reads: min(c.attr.MaxReadsIn, c.attr.MaxReadsOut, maxReadsInFlight), Atomics: has.Has(driver.CapAtomics),
	}
	_, _ = rand.Read(l.attach.Nonce) // never fails
	if l.own != nil && l.own.credited {
		l.attach.Receives = idleReceives
	}
	l.failure.transport, l.failure.TearDown = c.transport, l.tearDown
	if device, ok := c.device.(*soft.Device); ok && c.transport == wire.TCP {
		l.lifeline.stream = device.NewStream()
	}

	q, start := &l.sendQueue, transport.Ticket(l.attach.Start)
	q.lifeline = &l.lifeline
	if q.mu = l.path.SendLock; q.mu == nil {
		q.mu = new(sync.Mutex)
	}
	q.queued, q.posted, q.retired, q.signalled, q.reached = start, start, start, start, start
	q.depth, q.shared, q.poll = transport.Ticket(c.sizes.sendDepth), c.send, c.queue
	q.failure, q.remote, q.probe = &l.failure, &l.remote, &l.probe
	q.coalescer = coalescer{packBurst: packBurst, chains: c.transport == wire.RDMA && !l.path.Stream}
	if l.path.Stream {
		q.coalescer.packBurst = math.MaxInt
	}
	q.framer = framer{
		qp: l.qp, id: l.id, inline: l.qp.Caps().Inline, maxSGE: min(sendSGEs, c.attr.MaxSGE),
		domain: c.memory.domain, stagingArea: &c.memory.staging, poll: c.queue, nextFrame: l.attach.Start,
		bare: l.path.BareFrames && q.coalescer.chains,
	}
	l.remote = remoteAccess{
		queue: q, memory: c.memory, windows: windowSet{closer: &c.memory.closer},
		exactRegions: hardware.NeedsExactRegion(has), bindsMustLead: hardware.BindsMustLead(has), filler: wire.KindCredit,
	}
	if l.path.Numbered {
		l.remote.filler = wire.KindPing
	}
	l.remote.abilities.ReadOnly = !c.memory.pins
	if !has.Has(driver.CapWindows) {
		l.remote.abilities.Windows = fmt.Errorf("device %s has no memory windows: %w", c.name, errors.ErrUnsupported)
	}
}

// Parts is the link as the protocol sees it.
func (l *Link) Parts() transport.Parts {
	c := l.context
	return transport.Parts{
		Link: &l.sendQueue, SendLock: l.sendQueue.mu, Queue: c.queue, Memory: c.memory, Remote: &l.remote, Limits: c.sizes.limits,
	}
}

// Attach describes the queue pair to the peer.
func (l *Link) Attach() *wire.Attach { return &l.attach }

// Start has the link call handler, which ends it with Abort even if Start fails.
func (l *Link) Start(handler transport.Handler) error {
	l.handler, l.sendQueue.handler = handler, handler
	c := l.context
	c.router.add(l)
	if c.slots == nil {
		return c.failure()
	}
	return cmp.Or(c.failure(), c.slots.grow(), c.failure())
}

// Connect takes the queue pair to RTS, after which frames may arrive.
func (l *Link) Connect(theirs *wire.Attach) error {
	l.setup.Lock()
	defer l.setup.Unlock()
	if err := l.failure.Cause(); err != nil {
		return err
	}
	attr, err := l.attributes(theirs)
	if err != nil {
		return err
	}
	l.context.router.with(l.attach.QP, func(*Link) {
		l.inflow.nextFrame, l.inflow.consumed = theirs.Start, l.attach.Start
		if l.inflow.probes = 1; l.path.ShortProbe {
			l.inflow.probes++
		}
		if l.path.Transport == wire.TCP { // the handshake has just proved that path
			l.inflow.state = expectFrames
		}
	})
	l.sendQueue.mu.Lock()
	l.sendQueue.framer.peerID, l.sendQueue.framer.reported, l.probe.peerNonce = theirs.Conn, theirs.Start, theirs.Nonce
	l.remote.abilities.Reads, l.remote.abilities.Atomics = attr.MaxReadsOut > 0, l.attach.Atomics && theirs.Atomics
	if l.path.FrameCredit && l.attach.Receives+theirs.Receives > 0 {
		err = l.sendQueue.useSignals(theirs.Receives)
	}
	l.sendQueue.mu.Unlock()
	if err != nil {
		return err
	}
	for state := driver.StateInit; state <= driver.StateRTS; state++ {
		if err := driver.Advance(l.qp, driver.RC, state, attr); err != nil {
			return err
		}
		if l.connected = true; state == driver.StateInit && l.own != nil {
			l.context.router.with(l.attach.QP, func(*Link) { l.own.open() })
		}
	}
	return nil
}

func (l *Link) attributes(theirs *wire.Attach) (_ driver.QPAttr, err error) {
	config := &l.context.shard.owner.config
	reads := uint8(min(l.attach.Reads, theirs.Reads))
	attr := driver.QPAttr{
		Port: l.source.port, MTU: l.mtu, DestQP: theirs.QP, SendPSN: l.attach.PSN, RecvPSN: theirs.PSN,
		MaxReadsIn: reads, MaxReadsOut: reads,
		Timeout: hardware.AckTimeoutWithin(config.PeerTimeout/2, l.context.attr.Provider), Retries: hardware.Retries,
		RNRRetries: hardware.RNRForever, MinRNRTimer: hardware.RNRTimer,
		Access: driver.AccessRemoteRead | driver.AccessRemoteWrite,
		Path:   driver.Address{Port: 1, Global: true, GID: theirs.GID, SourceIndex: l.source.index},
	}
	if l.attach.Atomics {
		attr.Access |= driver.AccessRemoteAtomic
	}
	if l.path.Transport == wire.RDMA {
		attr.Path = fabric.Address(l.path.Local, l.path.Remote, config.TrafficClass, config.ServiceLevel)
		attr.PKeyIndex, err = fabric.PKeyIndex(l.path.Local, l.path.Remote)
	} else if l.lifeline.stream != nil {
		attr.Path.GID = l.lifeline.stream.GID()
	}
	return attr, err
}
