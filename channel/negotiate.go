package channel

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var errNoCommonFabric = errors.New("the two hosts have no kind of RDMA port in common")

// describeSelf fills in our hello, with the RDMA addresses as they are now.
func (h *handshake) describeSelf() {
	settings, host := h.ep.settings, h.ep.host
	h.ours = &wire.Hello{
		Window: settings.Window, MaxMessage: settings.MaxMessageSize,
		Host: host.host, Network: host.network, User: host.user, Declines: map[string]string{},
	}
	h.declined = map[Transport]error{}
	for _, t := range transports {
		var err error
		if !h.transport.allows(t) {
			err = onlyError(h.transport)
		} else if t == RDMA {
			h.ours.Candidates, err = h.shard.candidates(h.selectors, ipOf(h.raw.LocalAddr()))
		}
		if err != nil {
			h.declined[t], h.ours.Declines[string(t)] = err, wire.Reason(err.Error())
		}
	}
}

type onlyError Transport

func (e onlyError) Error() string { return "the transport is set to " + string(e) }

func ipOf(addr net.Addr) netip.Addr {
	if tcp, ok := addr.(*net.TCPAddr); ok {
		return tcp.AddrPort().Addr().Unmap()
	}
	return netip.Addr{}
}

// A path is one way to try a transport.
type path struct {
	transport     Transport
	local, remote fabric.Candidate // on RDMA
	last          bool             // nothing is left to fall back on
}

// paths lists the ways to try a transport, or says why there is none. Both sides get the same
// list, since they work from the same two hellos.
func (h *handshake) paths(t Transport) ([]path, error) {
	if err := h.declined[t]; err != nil {
		return nil, err
	}
	if reason, declined := h.theirs.Declines[string(t)]; declined {
		return nil, peerSays(reason)
	}
	if t == SHM {
		if err := separation(h.ours, h.theirs); err != nil {
			return nil, err
		}
	}
	if t != RDMA {
		return []path{{transport: t, local: fabric.Candidate{Device: soft.Name}, last: true}}, nil
	}
	client, server := h.ours.Candidates, h.theirs.Candidates
	if !h.client {
		client, server = server, client
	}
	var paths []path
	for _, pair := range fabric.Pairs(client, server) {
		p := path{transport: t, local: client[pair.Client], remote: server[pair.Server]}
		if !h.client {
			p.local, p.remote = p.remote, p.local
		}
		paths = append(paths, p)
	}
	if paths == nil {
		return nil, errNoCommonFabric
	}
	_, peerDeclines := h.theirs.Declines[string(TCP)]
	paths[len(paths)-1].last = h.declined[TCP] != nil || peerDeclines
	return paths, nil
}

// negotiate tries each transport in turn, and returns an established connection.
func (h *handshake) negotiate() (*Conn, error) {
	var passedOver []Rejection
	for _, t := range transports {
		paths, reason := h.paths(t)
		for _, p := range paths {
			c, err := h.attempt(p)
			if h.broken != nil {
				return nil, h.broken
			}
			if err == nil {
				c.choice.PassedOver = passedOver
				return c, h.establish(c)
			}
			if t == RDMA {
				err = fmt.Errorf("from %v to %v: %w", p.local, p.remote, err)
			}
			reason = cmp.Or(reason, err) // the best path's failure says the most
		}
		passedOver = append(passedOver, Rejection{t, reason})
	}
	var tried noTransportError
	for _, r := range passedOver {
		if h.transport.allows(r.Transport) {
			tried = append(tried, r)
		}
	}
	return nil, tried
}

// attempt connects a queue pair on one path. Each step ends with both sides agreeing on how it
// went, so they give up together, and neither sends before the other is ready.
func (h *handshake) attempt(p path) (_ *Conn, err error) {
	c, ours, err := h.prepare(p)
	if c != nil {
		defer func() {
			if err != nil {
				c.discard(err)
			}
		}()
	}
	theirs, err := h.agree(wire.Step{Attach: ours}, err)
	if err == nil && theirs.Attach == nil {
		h.broken = wire.Violation("its handshake lacks a queue pair")
		err = h.broken
	}
	if err != nil {
		return nil, err
	}
	if _, err = h.agree(wire.Step{}, c.connect(p, ours, theirs.Attach)); err != nil {
		return nil, err
	}
	if p.transport != TCP {
		_, err = h.agree(wire.Step{}, c.probe(h.ctx, p))
	}
	return c, err
}

// establish gives the connection the socket and adds it to the endpoint, or else closes it.
func (h *handshake) establish(c *Conn) error {
	carrier := h.raw
	if conn, ok := h.conn.(*tls.Conn); ok {
		state := conn.ConnectionState()
		if c.tls = &state; c.Transport() == TCP {
			carrier = conn
		}
	}
	err := h.take()
	if err == nil {
		err = c.attachSocket(carrier)
	}
	if err != nil {
		c.discard(err)
		return err
	}
	h.ep.adopt(c)
	h.ep.settings.Logger.Info("verbena: connected", "local", c.local, "remote", c.remote, "transport", c.choice)
	return nil
}
