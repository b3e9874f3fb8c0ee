//go:build linux

package rpc_test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// selfSigned returns a certificate for a name, and a pool that trusts it.
func selfSigned(t *testing.T, name string) ([]tls.Certificate, *x509.CertPool) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, DNSNames: []string{name}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	certificate, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	pool := x509.NewCertPool()
	pool.AddCert(certificate)
	return []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}, pool
}

func TestAHandlerKnowsItsCallersCertificate(t *testing.T) {
	ours, trustsUs := selfSigned(t, "store")
	theirs, trustsThem := selfSigned(t, "alice")
	eachTransport(t, func(t *testing.T, m medium) {
		home := verbenatest.Open(t, m.config(channel.Config{
			TLS: &tls.Config{Certificates: ours, ClientCAs: trustsThem, ClientAuth: tls.RequireAndVerifyClientCert},
		}))
		s := startOn(t, home, verbenatest.Open(t, nil), "127.0.0.1:0", nil)
		s.Handle("who", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
			return rpc.Message{Header: []byte(r.Conn.TLS().PeerCertificates[0].Subject.CommonName)}, nil
		})
		ask := func(certificates []tls.Certificate) (string, error) {
			config := &tls.Config{Certificates: certificates, RootCAs: trustsUs, ServerName: "store"}
			client := rpc.NewClient(channel.Dialer{Endpoint: s.callers, Transport: m.transport, TLS: config}, s.address)
			defer client.Close()
			return call(s.ctx, client, "who", "", 0)
		}
		name, err := ask(theirs)
		require.NoError(t, err)
		assert.Equal(t, "alice", name)
		_, err = ask(nil)
		assert.ErrorIs(t, err, rpc.ErrUnavailable)
	})
}
