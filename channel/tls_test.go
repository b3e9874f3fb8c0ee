//go:build linux

package channel

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"math/big"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/noise"
)

type testPKI struct {
	root *x509.Certificate
	key  ed25519.PrivateKey
}

func newPKI(t *testing.T) *testPKI {
	var pki testPKI
	pki.root, pki.key = pki.issue(t, "root")
	return &pki
}

func (p *testPKI) issue(t *testing.T, name string) (*x509.Certificate, ed25519.PrivateKey) {
	public, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{{127, 0, 0, 1}},
		NotAfter: time.Now().Add(time.Hour), IsCA: p.root == nil, BasicConstraintsValid: true,
	}
	parent, signer := p.root, p.key
	if parent == nil {
		parent, signer = template, key
	}
	der, err := x509.CreateCertificate(nil, template, parent, public, signer)
	require.NoError(t, err)
	certificate, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	return certificate, key
}

func (p *testPKI) config(t *testing.T, name string) *tls.Config {
	certificate, key := p.issue(t, name)
	roots := x509.NewCertPool()
	roots.AddCert(p.root)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate.Raw}, PrivateKey: key}},
		RootCAs:      roots, ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert,
	}
}

func TestEachRoleMayHaveItsOwnTLS(t *testing.T) {
	checkResources(t)
	pki := newPKI(t)
	both := open(t, Config{TLS: newPKI(t).config(t, "unused"), ServerTLS: pki.config(t, "server"), ClientTLS: pki.config(t, "alice")})
	client, server := connect(t, both, listen(t, both))
	require.Equal(t, "alice", server.TLS().PeerCertificates[0].Subject.CommonName)
	require.Equal(t, "server", client.TLS().PeerCertificates[0].Subject.CommonName)

	client, _ = connect(t, open(t, Config{ServerTLS: pki.config(t, "server")}), listen(t, open(t, Config{ClientTLS: pki.config(t, "alice")})))
	require.Nil(t, client.TLS())
}

func TestTLSNamesThePeerAndRefusesStrangers(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		pki, ctx := newPKI(t), testContext(t)
		ep := open(t, config)
		config.TLS = pki.config(t, "server")
		ln := listen(t, open(t, config))

		stranger := pki.config(t, "mallory")
		stranger.Certificates = newPKI(t).config(t, "mallory").Certificates
		_, err := Dialer{Endpoint: ep, TLS: stranger}.Dial(ctx, ln.Addr().String())
		require.ErrorContains(t, err, "certificate")
		_, err = ep.Dial(ctx, ln.Addr().String())
		require.ErrorContains(t, err, "the server requires TLS")
		require.ErrorIs(t, err, ErrMismatch)

		client, err := Dialer{Endpoint: ep, TLS: pki.config(t, "alice")}.Dial(ctx, ln.Addr().String())
		require.NoError(t, err)
		server, err := ln.Accept(ctx)
		require.NoError(t, err)
		require.Equal(t, "alice", server.TLS().PeerCertificates[0].Subject.CommonName)
		require.Equal(t, "server", client.TLS().PeerCertificates[0].Subject.CommonName)
		send(t, client, 1, 200_000)
		require.NoError(t, client.Close())
		expect(t, server, 1, 200_000)
	})
}

// A tappedConn is a user's own kind of connection, which notes what is written to it.
type tappedConn struct {
	*net.TCPConn
	tap *tap
}

type tap struct {
	mu      sync.Mutex
	written []byte
	open    atomic.Int32
}

func (t *tap) wrap(conn net.Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	t.open.Add(1)
	return tappedConn{conn.(*net.TCPConn), t}, nil
}

func (t *tap) dial(ctx context.Context, network, address string) (net.Conn, error) {
	return t.wrap(new(net.Dialer).DialContext(ctx, network, address))
}

func (t *tap) saw(data []byte) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return bytes.Contains(t.written, data)
}

func (c tappedConn) Write(p []byte) (int, error) {
	c.tap.mu.Lock()
	c.tap.written = append(c.tap.written, p...)
	c.tap.mu.Unlock()
	return c.TCPConn.Write(p)
}

func (c tappedConn) Close() error {
	err := c.TCPConn.Close()
	if err == nil {
		c.tap.open.Add(-1)
	}
	return err
}

type tappedListener struct {
	net.Listener
	tap *tap
}

func (l tappedListener) Accept() (net.Conn, error) { return l.tap.wrap(l.Listener.Accept()) }

func TestOwnListenerAndDialFunctionCarryTheSocket(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		for _, secured := range []*tls.Config{nil, newPKI(t).config(t, "both")} {
			var wire tap
			config.NetDial, config.TLS = wire.dial, secured
			socket, err := net.Listen("tcp", "127.0.0.1:0")
			require.NoError(t, err)
			ln, err := open(t, config).ListenOn(tappedListener{socket, &wire})
			require.NoError(t, err)
			client, server := connect(t, open(t, config), ln)
			send(t, client, 1, 100)
			require.NoError(t, client.Close())
			expect(t, server, 1, 100)
			<-server.Done()
			require.Zero(t, wire.open.Load())
			require.Equal(t, secured == nil, wire.saw([]byte(`"hello"`)))
			require.Equal(t, secured == nil && config.Transport == TCP, wire.saw(noise.Bytes(1, 100)))
		}
	})
}
