package channel

import (
	"context"
	"net"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/session"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A backend gives one handshake the devices of one shard.
type backend struct {
	ep            *Endpoint
	shard         *rc.Shard
	selectors     []fabric.Selector
	stream        bool
	local, remote net.Addr // of the socket
}

func (ep *Endpoint) newBackend(socket net.Conn, selectors []fabric.Selector, stream bool) handshake.Backend {
	return &backend{ep, ep.nextShard(), selectors, stream, socket.LocalAddr(), socket.RemoteAddr()}
}

func (b *backend) Candidates(local netip.Addr) ([]fabric.Candidate, error) {
	return b.shard.Candidates(b.selectors, local)
}

func (b *backend) InvalidateCandidates() { b.shard.InvalidateCandidates() }

// Prepare makes a link, and a connection on it, that are ready to meet the peer's.
func (b *backend) Prepare(path handshake.Path) (handshake.Attempt, error) {
	link, err := b.shard.NewLink(rc.Path{
		Transport: path.Transport, Local: path.Local, Remote: path.Remote,
		Stream: b.stream, BareFrames: path.Features.Has(wire.FeatureBareFrames),
	})
	if err != nil {
		return nil, err
	}
	settings := b.ep.settings
	c := &Conn{ep: b.ep, local: b.local, remote: b.remote, choice: choiceOf(path)}
	c.session = session.New(link.Parts(), session.Config{
		Stream: b.stream, Window: settings.Window, GrowWindow: settings.growWindows, MaxMessage: settings.MaxMessageSize,
		PeerWindow: path.Peer.Window, PeerMaxMessage: path.Peer.MaxMessage, PullAhead: path.Features.Has(wire.FeaturePullAhead),
		Linger: settings.Linger, Ours: link.Attach(), Budgets: &b.ep.budgets, Owner: owner{c},
	})
	if err := link.Start(c.session.Handler()); err != nil {
		c.discard(err)
		return nil, err
	}
	return attempt{c, link}, nil
}

func choiceOf(path handshake.Path) Choice {
	choice := Choice{Transport: Transport(path.Transport)}
	if local := path.Local; local.Device != "" {
		choice.Device, choice.Port, choice.GID = local.Device, int(local.Port), local.GID.Addr().String()
		choice.LinkLayer, choice.MTU = local.LinkLayer.String(), min(local.MTU, path.Remote.MTU)
	}
	return choice
}

// owner is a connection as its session sees it.
type owner struct{ conn *Conn }

func (o owner) OpError(op string, err error) error { return o.conn.opError(op, err) }

func (o owner) Lost(cause error) {
	if o.conn.established.Load() {
		o.conn.ep.connFailed(o.conn, cause)
	}
}

// An attempt is a connection that its handshake is still trying.
type attempt struct {
	conn *Conn
	link *rc.Link
}

func (a attempt) Attach() *wire.Attach            { return a.link.Attach() }
func (a attempt) Probe(ctx context.Context) error { return a.link.Probe(ctx) }
func (a attempt) Discard(cause error)             { a.conn.discard(cause) }

func (a attempt) Connect(theirs *wire.Attach) error {
	a.conn.session.Meet(theirs)
	return a.link.Connect(theirs)
}

// establish gives the socket to the link that a handshake chose, and adds its connection to the
// endpoint. If it fails, it closes both.
func (ep *Endpoint) establish(result *handshake.Result) (*Conn, error) {
	a, _ := result.Attempt.(attempt)
	c := a.conn
	c.tls, c.choice.PassedOver = result.TLS, rejections(result.PassedOver)
	c.established.Store(true)
	if err := a.link.TakeSocket(result.Socket); err != nil {
		c.established.Store(false)
		c.discard(err)
		return nil, err
	}
	ep.adopt(c)
	ep.settings.Logger.Info("verbena: connected", "local", c.local, "remote", c.remote, "transport", c.choice)
	return c, nil
}
