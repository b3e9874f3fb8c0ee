package channel

import (
	"cmp"
	"context"
	"crypto/rand"
	mathrand "math/rand/v2"
	"net"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A backend gives one handshake the devices of one shard.
type backend struct {
	shard         *shard
	selectors     []fabric.Selector
	stream        bool
	local, remote net.Addr // of the socket
}

func (ep *Endpoint) newBackend(socket net.Conn, selectors []fabric.Selector, stream bool) handshake.Backend {
	return &backend{shard: ep.nextShard(), selectors: selectors, stream: stream, local: socket.LocalAddr(), remote: socket.RemoteAddr()}
}

func (b *backend) Candidates(local netip.Addr) ([]fabric.Candidate, error) {
	rdmaDevices{b.shard}.handlePendingEvents()
	return b.shard.survey.Candidates(b.selectors, local)
}

func (b *backend) InvalidateCandidates() { b.shard.survey.Invalidate() }

// Prepare makes a connection whose queue pair is ready to be connected.
func (b *backend) Prepare(agreed handshake.Path) (handshake.Attempt, error) {
	p := path{transport: Transport(agreed.Transport), local: agreed.Local, remote: agreed.Remote}
	c, err := b.newConn(p)
	if err != nil {
		return nil, err
	}
	card, settings := c.card, c.ep.settings
	_, _ = rand.Read(c.nonce[:]) // never fails
	start := cmp.Or(settings.hooks.Start, mathrand.Uint32())
	c.sendCredit = wire.NewSendCredit(agreed.Peer.Window, start)
	c.recvCredit = wire.NewRecvCredit(settings.Window, 0)
	q := &c.sendq
	q.enqueued, q.posted, q.retired, q.signalled, q.nextFrame = start, start, start, start, start
	c.peerLimit = min(agreed.Peer.MaxMessage, MaxMessageSize)
	if device, ok := card.device.(*soft.Device); ok && p.transport == TCP {
		c.link = device.NewStream()
	}
	attach := &wire.Attach{
		GID: c.source.gid, QP: c.qpNum, PSN: mathrand.Uint32N(1 << 24), Conn: c.id, Start: start, Nonce: c.nonce[:],
		Reads:   min(card.attr.MaxReadsIn, card.attr.MaxReadsOut, maxReads),
		Atomics: card.attr.Capabilities.Has(driver.CapAtomics),
	}
	err = card.add(c)
	if err == nil {
		err = card.receivers.grow()
	}
	if err != nil {
		c.discard(err)
		return nil, err
	}
	return &attempt{conn: c, path: p, attach: attach}, nil
}

// newConn makes a connection with its queue pair.
func (b *backend) newConn(p path) (*Conn, error) {
	ep, name := b.shard.ep, soft.Name
	if p.transport == RDMA {
		name = p.local.Device
	}
	card, err := b.shard.acquire(p.transport, name)
	if err != nil {
		return nil, err
	}
	c := &Conn{
		ep: ep, card: card, id: card.lastID.Add(1), isStream: b.stream,
		local: b.local, remote: b.remote, choice: Choice{Transport: p.transport},
		done: make(chan struct{}), lastRequest: make(chan struct{}, 1),
	}
	err = c.createQueuePair(p)
	if p.transport == RDMA && lacksPinnedMemory(err) {
		ep.unpinIdle()
		err = c.createQueuePair(p)
	}
	if err != nil {
		card.release()
		return nil, err
	}
	ep.teardowns.Add(1)
	return c, nil
}

// A path is what a queue pair is connected over.
type path struct {
	transport     Transport
	local, remote fabric.Candidate // on RDMA
}

// An attempt is a connection that its handshake is still trying.
type attempt struct {
	conn   *Conn
	path   path
	attach *wire.Attach
}

func (a *attempt) Attach() *wire.Attach              { return a.attach }
func (a *attempt) Connect(theirs *wire.Attach) error { return a.conn.connect(a.path, a.attach, theirs) }
func (a *attempt) Probe(ctx context.Context) error   { return a.conn.probe(ctx) }
func (a *attempt) Discard(cause error)               { a.conn.discard(cause) }

// establish gives the socket to the connection that a handshake chose, and adds the connection to
// the endpoint. If it fails, it closes both.
func (ep *Endpoint) establish(result *handshake.Result) (*Conn, error) {
	c := result.Attempt.(*attempt).conn
	c.tls, c.choice.PassedOver = result.TLS, rejections(result.PassedOver)
	if err := c.attachSocket(result.Socket); err != nil {
		c.discard(err)
		return nil, err
	}
	ep.adopt(c)
	ep.settings.Logger.Info("verbena: connected", "local", c.local, "remote", c.remote, "transport", c.choice)
	return c, nil
}

// rdmaDevices lends a shard's RDMA devices to its survey.
type rdmaDevices struct{ shard *shard }

func (d rdmaDevices) List() ([]string, error) { return d.shard.driverFor(RDMA).List() }

func (d rdmaDevices) Borrow(name string) (driver.Device, func(), error) {
	c, err := d.shard.acquire(RDMA, name)
	if err != nil {
		return nil, nil, err
	}
	return c.device, c.release, nil
}

// handlePendingEvents handles the async events that the reactor has not reached yet, so that a
// handshake right after an address has changed does not get the survey from before it.
func (d rdmaDevices) handlePendingEvents() {
	var cards []*card
	d.shard.mu.Lock()
	for c := range d.shard.cards {
		if c.transport == RDMA && c.failure() == nil {
			c.users.Add(1)
			cards = append(cards, c)
		}
	}
	d.shard.mu.Unlock()
	for _, c := range cards {
		c.handleEvents()
		c.release()
	}
}
