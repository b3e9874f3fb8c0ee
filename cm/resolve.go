package cm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
)

// resolveTimeout is how long the kernel looks for a neighbour, and then for a route.
const resolveTimeout = 5 * time.Second

// Resolve finds the device and the route to address, which is "host:port", and returns a Conn that
// is ready for [Conn.Connect]. Of a name's addresses it takes the first that a device can reach.
// It sends nothing to the peer's program.
func (m *Manager) Resolve(ctx context.Context, address string) (*Conn, error) {
	c, err := tryEach(ctx, address, nil, func(remote netip.AddrPort) (*Conn, error) {
		c, err := newOwner(m, func(id ibverbs.CMID) *Conn { return m.newConn(id, resolved) })
		if err != nil {
			return nil, err
		}
		if err := c.resolve(ctx, remote); err != nil {
			return nil, errors.Join(explain(err), c.Close())
		}
		return c, nil
	})
	if err != nil {
		return nil, fmt.Errorf("resolve %s: %w", address, err)
	}
	return c, nil
}

func (c *Conn) resolve(ctx context.Context, remote netip.AddrPort) error {
	local := netip.AddrPortFrom(c.manager.config.Source, 0)
	_, err := c.step(ctx, ibverbs.CMAddrResolved, func() error { return c.id.ResolveAddr(local, remote, resolveTimeout) })
	if err != nil {
		return err
	}
	event, err := c.step(ctx, ibverbs.CMRouteResolved, func() error { return c.id.ResolveRoute(resolveTimeout) })
	if err != nil {
		return err
	}
	c.route = event.Route
	c.device, err = c.manager.Device(c.route.Device)
	return err
}

// tryEach calls try with each IP address of "host:port" until one works. Wildcards stand for an
// empty host.
func tryEach[T any](ctx context.Context, address string, wildcards []netip.Addr,
	try func(netip.AddrPort) (*T, error),
) (*T, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, err
	}
	ips := wildcards
	if ip, notLiteral := netip.ParseAddr(host); notLiteral == nil {
		ips = []netip.Addr{ip}
	} else if host != "" {
		if ips, err = net.DefaultResolver.LookupNetIP(ctx, "ip", host); err != nil {
			return nil, err
		}
	}
	if len(ips) == 0 {
		return nil, &net.AddrError{Err: "missing host in address", Addr: address}
	}
	var failures error
	for _, ip := range ips {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		result, err := try(netip.AddrPortFrom(ip.Unmap(), uint16(port)))
		if err == nil {
			return result, nil
		}
		failures = errors.Join(failures, err)
	}
	return nil, failures
}
