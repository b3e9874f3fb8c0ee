package bench

import (
	"cmp"
	"context"
	"fmt"
	"net"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/hooks"
)

// Config is the configuration of an endpoint with these settings.
func (s Settings) Config() *channel.Config {
	config := &channel.Config{
		Transport: channel.Transport(s.Transport), Devices: s.Device, BusyPoll: s.BusyPoll,
		TrafficClass: s.TrafficClass, ServiceLevel: s.ServiceLevel,
	}
	if s.Hooks != nil {
		*hooks.Of(config) = *s.Hooks
	}
	if s.Spin != nil {
		config.Spin = cmp.Or(*s.Spin, channel.NoSpin)
	}
	return config
}

// CheckSettings says why no endpoint opens with the settings and the environment.
func CheckSettings(s Settings) error {
	ep, err := channel.Open(s.Config())
	if err != nil {
		return err
	}
	return ep.Close()
}

// An endpoint carries a job on Verbena.
type endpoint struct {
	*channel.Endpoint
	via      Via
	messages *channel.Listener
	streams  net.Listener
}

func openEndpoint(job Job) (carrier, error) {
	ep, err := channel.Open(job.Settings.Config())
	if err != nil {
		return nil, err
	}
	return &endpoint{Endpoint: ep, via: job.Via}, nil
}

func (e *endpoint) listen(address string) (_ net.Addr, err error) {
	if e.via == Stream {
		if e.streams, err = e.ListenStream(address); err != nil {
			return nil, err
		}
		return e.streams.Addr(), nil
	}
	if e.messages, err = e.Listen(address); err != nil {
		return nil, err
	}
	return e.messages.Addr(), nil
}

func (e *endpoint) accept(ctx context.Context, job Job) (link, error) {
	if e.via == Stream {
		return acceptStream(ctx, e.streams, job)
	}
	conn, err := e.messages.Accept(ctx)
	if err != nil {
		return nil, err
	}
	l := &messageLink{Conn: conn, job: job}
	switch job.Work {
	case Read, Write:
		return newTargetLink(ctx, l, 1)
	case Scatter:
		return newTargetLink(ctx, l, scatterBlocks)
	case Blocks:
		return newTargetLink(ctx, l, job.listedPages())
	}
	return l, nil
}

func (e *endpoint) dial(ctx context.Context, address string, job Job) (link, error) {
	if e.via == Stream {
		conn, err := e.DialContext(ctx, "tcp", address)
		if err != nil {
			return nil, err
		}
		return newStreamLink(conn, job), nil
	}
	conn, err := e.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	l := &messageLink{Conn: conn, job: job}
	switch job.Work {
	case OwnMemory:
		return newOwnLink(e.Endpoint, l)
	case Read, Write:
		return newOneSidedLink(ctx, l)
	case Scatter:
		return newScatterLink(ctx, l)
	case Blocks:
		return newBlocksLink(ctx, l)
	}
	return l, nil
}

func (e *endpoint) usage() Usage {
	s := e.Stats()
	return Usage{Events: int64(s.Events), AckCalls: int64(s.AckCalls), Copied: int64(s.BytesCopied)}
}

func (e *endpoint) pooled() int64 { return e.Stats().MappedBytes }

// A Path says what carries a connection, and why nothing better does.
type Path struct {
	Transport string `json:"transport"`
	// These describe the client's end on rdma.
	Device     string `json:"device,omitempty"`
	Port       int    `json:"port,omitempty"`
	Link       string `json:"link,omitempty"`
	GID        string `json:"gid,omitempty"`
	MTU        int    `json:"mtu,omitempty"`
	MTULowered bool   `json:"mtu_lowered,omitempty"`

	PassedOver []Rejection `json:"passed_over,omitempty"`
}

// A Rejection says why a transport was not used.
type Rejection struct {
	Transport string `json:"transport"`
	Reason    string `json:"reason"`
}

func (p Path) String() string {
	switch channel.Transport(p.Transport) {
	case channel.SHM:
		return "shared memory"
	case channel.TCP:
		return "a TCP connection"
	}
	return fmt.Sprintf("%s port %d, %s, GID %s, MTU %d", p.Device, p.Port, p.Link, p.GID, p.MTU)
}

func pathOf(l link) Path {
	type chosen interface{ Choice() channel.Choice }
	conn, ok := l.(chosen)
	if stream, isStream := l.(*streamLink); isStream {
		conn, ok = stream.Conn.(chosen)
	}
	if !ok {
		return Path{}
	}
	c := conn.Choice()
	p := Path{string(c.Transport), c.Device, c.Port, c.LinkLayer, c.GID, c.MTU, c.MTULowered, nil}
	for _, r := range c.PassedOver {
		p.PassedOver = append(p.PassedOver, Rejection{string(r.Transport), r.Err.Error()})
	}
	return p
}
