package channel

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/handshake"
)

// A Dialer dials from an endpoint with other settings than the endpoint's. Each zero field leaves
// the field of the same name in its Config.
type Dialer struct {
	Endpoint  *Endpoint
	Transport Transport
	Devices   string
	TLS       *tls.Config
	// ServerName is what the server's certificate must name, if the TLS configuration does not say. It
	// is for a caller that has resolved a name itself. The default is the host of the address.
	ServerName string
}

// maxDials is how many times a dial connects, if its handshake is cut short.
const maxDials = 3

// Dial connects to a Listener at a host:port address, for messages. For a net.Conn, use DialStream. The context
// covers only the set-up. If the server hangs up in the handshake, as one does that is being restarted, Dial
// tries twice more.
func (ep *Endpoint) Dial(ctx context.Context, address string) (*Conn, error) {
	return Dialer{Endpoint: ep}.Dial(ctx, address)
}

// DialContext connects to a stream listener. The network is "tcp", "tcp4", "tcp6" or "unix", and is that
// of the handshake. It has the name and the form of http.Transport's field, and is otherwise DialStream.
// The result is a *Stream, unless Config.PlainTCP led to a plain server.
func (ep *Endpoint) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return Dialer{Endpoint: ep}.DialContext(ctx, network, address)
}

// DialStream is DialContext on "tcp". It fits grpc.WithContextDialer.
func (ep *Endpoint) DialStream(ctx context.Context, address string) (net.Conn, error) {
	return Dialer{Endpoint: ep}.DialStream(ctx, address)
}

// DialStream is Endpoint.DialStream with the dialer's settings.
func (d Dialer) DialStream(ctx context.Context, address string) (net.Conn, error) {
	return d.DialContext(ctx, "tcp", address)
}

// Dial is Endpoint.Dial with the dialer's settings.
func (d Dialer) Dial(ctx context.Context, address string) (*Conn, error) {
	m, err := d.dial(ctx, "tcp", address, false)
	c, _ := m.(*Conn)
	return c, dialError("tcp", address, err)
}

// DialContext is Endpoint.DialContext with the dialer's settings.
func (d Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if network != "tcp" && network != "tcp4" && network != "tcp6" && network != "unix" {
		return nil, dialError(network, address, net.UnknownNetworkError(network))
	}
	m, err := d.dial(ctx, network, address, true)
	if errors.Is(err, handshake.ErrPlainServer) {
		d.Endpoint.settings.Logger.Info("verbena: using plain TCP", "remote", address, "reason", err)
		return d.Endpoint.connect(ctx, network, address)
	}
	if err != nil {
		return nil, dialError(network, address, err)
	}
	return m.asStream(), nil
}

// A namedAddr is an address that may not have been resolved.
type namedAddr struct{ network, address string }

func (a namedAddr) Network() string { return a.network }
func (a namedAddr) String() string  { return a.address }

func dialError(network, address string, err error) error {
	//nolint:errorlint // only an error that is itself of this form needs no wrapping
	if op, ok := err.(*net.OpError); err == nil || ok && op.Op == "dial" {
		return err
	}
	return &net.OpError{Op: "dial", Net: network, Addr: namedAddr{network, address}, Err: err}
}

func (ep *Endpoint) connect(ctx context.Context, network, address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, ep.settings.HandshakeTimeout)
	defer cancel()
	return ep.settings.NetDial(ctx, network, address)
}

// configure applies the dialer's settings over the endpoint's.
func (d Dialer) configure(address string, stream bool) (config handshake.Config, selectors []fabric.Selector, err error) {
	if d.Endpoint == nil {
		return config, nil, errors.New("the Dialer has no Endpoint")
	}
	settings := d.Endpoint.settings
	transport, err := ParseTransport(string(cmp.Or(d.Transport, settings.Transport)))
	if err != nil {
		return config, nil, fmt.Errorf("Dialer.Transport: %w", err)
	}
	selectors = settings.selectors
	if d.Devices != "" {
		if selectors, err = fabric.ParseSelectors(d.Devices); err != nil {
			return config, nil, fmt.Errorf("Dialer.Devices: %w", err)
		}
	}
	config = d.Endpoint.handshakeConfig(transport, stream)
	config.TLS = cmp.Or(d.TLS, settings.ClientTLS, settings.TLS)
	if config.TLS != nil && config.TLS.ServerName == "" {
		config.TLS = config.TLS.Clone()
		host, _, _ := net.SplitHostPort(address) // connecting reports a bad address
		config.TLS.ServerName = cmp.Or(d.ServerName, host)
	}
	return config, selectors, nil
}

func (d Dialer) dial(parent context.Context, network, address string, stream bool) (member, error) {
	config, selectors, err := d.configure(address, stream)
	if err != nil {
		return nil, err
	}
	ep := d.Endpoint
	if err := ep.enter(); err != nil {
		return nil, err
	}
	defer ep.calls.Done()
	if err := ep.registry.reserve(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(parent)
	defer cancel()
	defer context.AfterFunc(ep.open, cancel)()

	m, err := ep.dialOnce(ctx, network, address, config, selectors)
	// Nothing of the user's has been sent yet.
	for n := 1; n < maxDials && errors.Is(err, handshake.ErrHungUp) && !errors.Is(err, handshake.ErrPlainServer) && ctx.Err() == nil; n++ {
		m, err = ep.dialOnce(ctx, network, address, config, selectors)
	}
	if err == nil {
		return m, nil
	}
	ep.registry.unreserve()
	if ctx.Err() != nil {
		return nil, cmp.Or(parent.Err(), net.ErrClosed)
	}
	if !errors.Is(err, handshake.ErrPlainServer) {
		ep.handshakeFailed(namedAddr{network, address}, err)
	}
	return nil, err
}

// dialOnce connects a socket, and runs the client's handshake on it.
func (ep *Endpoint) dialOnce(ctx context.Context, network, address string, config handshake.Config, selectors []fabric.Selector) (member, error) {
	socket, err := ep.connect(ctx, network, address)
	if err != nil {
		return nil, err
	}
	result, err := handshake.Client(ctx, socket, config, ep.newBackend(socket, selectors, config.Stream))
	if err != nil {
		return nil, err
	}
	return ep.establish(result)
}
