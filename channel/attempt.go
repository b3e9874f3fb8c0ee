package channel

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/session"
	"github.com/verbena-rdma/verbena/internal/socket"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/bond"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/transport/shm"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A backend gives one handshake the transports of one shard.
type backend struct {
	ep            *Endpoint
	shard         *shard
	selectors     []fabric.Selector
	stream        bool
	local, remote net.Addr   // of the socket
	address       netip.Addr // that the handshake ranked our candidates by
}

// A link is one connection's end of any transport.
type link interface {
	Parts() transport.Parts
	Start(transport.Handler) error
	TakeSocket(net.Conn) error
}

func (ep *Endpoint) newBackend(socket net.Conn, selectors []fabric.Selector, stream bool) *backend {
	return &backend{ep: ep, shard: ep.nextShard(), selectors: selectors, stream: stream, local: socket.LocalAddr(), remote: socket.RemoteAddr()}
}

func (b *backend) Candidates(local netip.Addr) ([]fabric.Candidate, error) {
	b.address = local
	return b.shard.rc.Candidates(b.selectors, local)
}

func (b *backend) InvalidateCandidates() { b.shard.rc.InvalidateCandidates() }

func (b *backend) Meeting() ([]byte, error) {
	shard, err := b.shard.openSHM()
	if err != nil {
		return nil, err
	}
	return shard.Listen()
}

// Prepare makes a queue pair, and a connection on it, that are ready to meet the peer's.
func (b *backend) Prepare(path handshake.Path) (handshake.Attempt, error) {
	first := rc.Path{
		Transport: path.Transport, Local: path.Local, Remote: path.Remote, MaxMTU: path.MaxMTU,
		Stream: b.stream, BareFrames: path.Features.Has(wire.FeatureBareFrames), FrameCredit: path.Features.Has(wire.FeatureFrameCredit),
		ShortProbe: path.Transport == wire.RDMA && path.Features.Has(wire.FeatureShortProbe),
	}
	if path.Transport == wire.RDMA && path.Features.Has(wire.FeatureRoutes) {
		return b.prepareBond(path, first)
	}
	link, err := b.shard.rc.NewLink(first)
	if err != nil {
		return nil, err
	}
	a := b.newAttempt(link, path, link.Attach())
	return queuePairAttempt{a, link}, a.start()
}

// prepareBond is Prepare for a connection that may gain further queue pairs.
func (b *backend) prepareBond(path handshake.Path, first rc.Path) (handshake.Attempt, error) {
	config := bond.Config{
		Shard: b.shard.rc, Reactor: b.shard.native.Reactor, Path: first, PeerTimeout: b.ep.settings.PeerTimeout,
		Survey:  func() ([]fabric.Candidate, error) { return b.shard.rc.Candidates(b.selectors, b.address) },
		Changed: func(rail bond.RailStatus) { b.ep.railChanged(b.local, b.remote, rail) }, Report: b.ep.failures.add,
	}
	if rails := path.Rails; rails != nil {
		config.Movable, config.Client, config.Ours, config.Theirs = true, rails.Client, rails.Ours, rails.Theirs
	}
	rails, err := bond.New(config)
	if err != nil {
		return nil, err
	}
	a := b.newAttempt(rails, path, rails.First().Attach())
	a.conn.bond = rails
	return queuePairAttempt{a, rails.First()}, a.start()
}

// PrepareNative makes a connection on the native shm or tcp transport.
func (b *backend) PrepareNative(path handshake.Path, theirs *wire.Join) (handshake.NativeAttempt, error) {
	if path.Transport == wire.TCP && path.Features.Has(wire.FeatureBareStream) {
		return bareAttempt{}, nil
	}
	link, ours, err := b.newNativeLink(path, theirs)
	if err != nil {
		return nil, err
	}
	a := b.newAttempt(link, path, &path.Ours)
	a.join = ours
	a.conn.session.Meet(&path.Theirs)
	if err := a.start(); err != nil {
		return nil, err
	}
	return a, nil
}

func (b *backend) newNativeLink(path handshake.Path, theirs *wire.Join) (_ link, ours *wire.Join, err error) {
	if path.Transport == wire.TCP {
		shard, err := b.shard.openTCP()
		if err != nil {
			return nil, nil, err
		}
		return shard.NewLink(b.stream), nil, nil
	}
	shard, err := b.shard.openSHM()
	if err != nil {
		return nil, nil, err
	}
	var l *shm.Link
	if theirs != nil {
		l, err = shard.Accept(theirs, path.Ours.Nonce, b.stream)
	} else {
		l, err = shard.Dial(path.Meeting, path.Theirs.Nonce, b.stream)
	}
	if err != nil {
		return nil, nil, err
	}
	return l, l.Join(), nil
}

// An attempt is a connection that its handshake is still trying.
type attempt struct {
	conn *Conn
	link link
	join *wire.Join
}

func (b *backend) newAttempt(link link, path handshake.Path, ours *wire.Attach) *attempt {
	settings := b.ep.settings
	c := &Conn{ep: b.ep, id: identity{local: b.local, remote: b.remote, choice: choiceOf(path)}}
	c.session = session.New(link.Parts(), session.Config{
		Stream: b.stream, Window: settings.Window, GrowWindow: settings.growWindows, MaxMessage: settings.MaxMessageSize,
		PeerWindow: path.Peer.Window, PeerMaxMessage: path.Peer.MaxMessage,
		PullAhead: path.Features.Has(wire.FeaturePullAhead), Yield: path.Features.Has(wire.FeatureYield),
		Linger: settings.Linger, Ours: ours, Budgets: &b.ep.budgets, Owner: owner{c},
	})
	return &attempt{conn: c, link: link}
}

// start joins the link to the session, or else discards both.
func (a *attempt) start() error {
	handler := a.conn.session.Handler()
	if wrap := a.conn.ep.settings.hooks.WrapHandler; wrap != nil {
		handler = wrap(a.link.Parts(), handler)
	}
	err := a.link.Start(handler)
	if err != nil {
		a.Discard(err)
	}
	return err
}

func (a *attempt) Join() *wire.Join    { return a.join }
func (a *attempt) Discard(cause error) { a.conn.discard(cause) }

// A queuePairAttempt is an attempt that has to be connected and probed.
type queuePairAttempt struct {
	*attempt
	queuePair *rc.Link
}

func (a queuePairAttempt) Attach() *wire.Attach { return a.queuePair.Attach() }

func (a queuePairAttempt) Probe(ctx context.Context, fullWait time.Duration) error {
	return a.queuePair.ProbeBriefly(ctx, fullWait)
}

func (a queuePairAttempt) Connect(theirs *wire.Attach) error {
	a.conn.session.Meet(theirs)
	return a.queuePair.Connect(theirs)
}

// A bareAttempt holds nothing, since its stream will be the socket itself.
type bareAttempt struct{}

func (bareAttempt) Join() *wire.Join { return nil }
func (bareAttempt) Discard(error)    {}

// An outcome is an attempt that has worked.
type outcome interface {
	// establish takes the handshake's socket. If it fails, it closes that and discards the attempt.
	establish(*Endpoint, identity, net.Conn) (member, error)
}

func (a *attempt) establish(_ *Endpoint, id identity, socket net.Conn) (member, error) {
	c := a.conn
	c.id.tls, c.id.choice.PassedOver = id.tls, id.choice.PassedOver
	c.established.Store(true)
	if err := a.link.TakeSocket(socket); err != nil {
		c.established.Store(false)
		c.discard(err)
		return nil, err
	}
	return c, nil
}

func (bareAttempt) establish(ep *Endpoint, id identity, socket net.Conn) (member, error) {
	return newBareStream(ep, id, socket), nil
}

// establish adds the connection that a handshake chose to the endpoint. It takes the socket, even if it fails.
func (ep *Endpoint) establish(result *handshake.Result) (member, error) {
	id := identity{local: result.Socket.LocalAddr(), remote: result.Socket.RemoteAddr(), choice: choiceOf(result.Path), tls: result.TLS}
	id.choice.PassedOver = rejections(result.PassedOver)
	chosen, _ := result.Attempt.(outcome)
	conn := result.Socket
	if result.Proxied && result.Path.Transport != wire.TCP {
		conn = socket.Proxied{Conn: conn, KeepAlive: ep.settings.PeerTimeout / 4}
	}
	m, err := chosen.establish(ep, id, conn)
	if err != nil {
		return nil, err
	}
	ep.registry.adopt(m)
	ep.settings.Logger.Info("verbena: connected", "local", id.local, "remote", id.remote, "transport", id.choice)
	return m, nil
}

func choiceOf(path handshake.Path) Choice {
	choice := Choice{Transport: Transport(path.Transport)}
	if local := path.Local; local.Device != "" {
		choice.Device, choice.Port, choice.GID = local.Device, int(local.Port), local.GID.Addr().String()
		choice.LinkLayer, choice.MTU = local.LinkLayer.String(), path.MTU()
		choice.MTULowered = choice.MTU < min(local.MTU, path.Remote.MTU)
	}
	return choice
}
