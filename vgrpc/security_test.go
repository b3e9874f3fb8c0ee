//go:build linux

package vgrpc_test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/verbenatest"
	"github.com/verbena-rdma/verbena/vgrpc"
)

// mutualTLS returns a configuration for both ends, whose one certificate names store.test.
func mutualTLS(t *testing.T) *tls.Config {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "store"}, DNSNames: []string{"store.test"}, NotAfter: time.Now().Add(time.Hour),
		URIs: []*url.URL{{Scheme: "spiffe", Host: "test", Path: "/store"}},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	certificate, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	pool := x509.NewCertPool()
	pool.AddCert(certificate)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		RootCAs:      pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert,
	}
}

var identifying = &service{unary: func(ctx context.Context, _ *request) (*response, error) {
	from, _ := peer.FromContext(ctx)
	info, ok := from.AuthInfo.(credentials.TLSInfo)
	if !ok {
		return &response{Hostname: "nobody"}, nil
	}
	return &response{Hostname: fmt.Sprint(info.State.PeerCertificates[0].Subject.CommonName, " ", info.SPIFFEID, " ", info.SecurityLevel)}, nil
}}

// byName gives a server's address with the name of its certificate, and a resolver that knows that name.
func byName(t *testing.T, address string) (string, *net.Resolver) {
	var names nameServer
	names.hosts.Store(&[]string{"127.0.0.1"})
	_, port, _ := net.SplitHostPort(address)
	return "store.test.:" + port, names.resolver(t)
}

func TestSecretsGoOnlyWhereTheyAreEncryptedOrAllowed(t *testing.T) {
	eachTransport(t, func(t *testing.T, config channel.Config) {
		config.TLS = mutualTLS(t)
		_, address := serve(t, verbenatest.Open(t, &config), anyPort, nil, identifying.register)
		callers, ctx, secret := verbenatest.Open(t, &config), testContext(t), token{key: "secret", secure: true}
		require.NoError(t, errorOf(whoAnswers(ctx, dial(t, callers, address, &vgrpc.ClientConfig{Authority: "store.test"}))))
		address, resolver := byName(t, address)
		level, code := credentials.NoSecurity, codes.Unauthenticated
		if config.Transport == channel.TCP {
			level, code = credentials.PrivacyAndIntegrity, codes.OK
		}

		client := dial(t, callers, address, &vgrpc.ClientConfig{Resolver: resolver})
		name, err := whoAnswers(ctx, client, grpc.CallAuthority("store.test"))
		require.NoError(t, err)
		assert.Equal(t, "store spiffe://test/store "+level.String(), name)
		assert.Equal(t, codes.Unavailable, status.Code(errorOf(whoAnswers(ctx, client, grpc.CallAuthority("other.test")))))
		assert.Equal(t, code, status.Code(errorOf(whoAnswers(ctx, client, grpc.PerRPCCredentials(secret)))))

		for allowed, want := range map[bool]codes.Code{false: code, true: codes.OK} {
			client = dial(t, callers, address, &vgrpc.ClientConfig{
				Resolver: resolver, Credentials: []credentials.PerRPCCredentials{secret}, AllowUnencryptedCredentials: allowed,
			})
			assert.Equal(t, want, status.Code(errorOf(whoAnswers(ctx, client, grpc.PerRPCCredentials(secret)))))
		}
	})
}

func TestOrdinaryClientsCannotGoRoundTheEndpointsTLS(t *testing.T) {
	verbenatest.CheckLeaks(t)
	security, ctx := mutualTLS(t), testContext(t)
	server, address := serve(t, verbenatest.Open(t, &channel.Config{TLS: security}), anyPort, nil, identifying.register)
	ask := func(address string, config *tls.Config) (string, error) {
		option := unencrypted
		if config != nil {
			config.ServerName = "store.test"
			option = grpc.WithTransportCredentials(credentials.NewTLS(config))
		}
		return whoAnswers(ctx, dialPlain(t, address, option))
	}
	name, err := ask(address, security.Clone())
	require.NoError(t, err)
	assert.Equal(t, "store spiffe://test/store PrivacyAndIntegrity", name)
	assert.Equal(t, codes.Unavailable, status.Code(errorOf(ask(address, nil))))
	assert.Equal(t, codes.Unavailable, status.Code(errorOf(ask(address, &tls.Config{RootCAs: security.RootCAs}))))

	probes, err := net.Listen("tcp", anyPort)
	require.NoError(t, err)
	served := make(chan error, 1)
	go func() { served <- server.ServePlain(probes) }()
	name, err = ask(probes.Addr().String(), nil)
	require.NoError(t, err)
	assert.Equal(t, "nobody", name)
	server.GracefulStop()
	assert.NoError(t, await(t, served))

	_, address = serve(t, verbenatest.Open(t, nil), anyPort, &vgrpc.ServerConfig{VerbenaOnly: true}, identifying.register)
	assert.Equal(t, codes.Unavailable, status.Code(errorOf(ask(address, nil))))
}

func TestAClientFallsBackToAServerWithTLS(t *testing.T) {
	verbenatest.CheckLeaks(t)
	security, ctx := mutualTLS(t), testContext(t)
	_, address := servePlain(t, anyPort, identifying.register, grpc.Creds(credentials.NewTLS(security)))
	address, resolver := byName(t, address)
	callers := verbenatest.Open(t, &channel.Config{TLS: security})
	ask := func(config *tls.Config) (string, error) {
		return whoAnswers(ctx, dial(t, callers, address, &vgrpc.ClientConfig{
			Resolver: resolver, Fallback: []grpc.DialOption{grpc.WithTransportCredentials(credentials.NewTLS(config))},
		}))
	}
	name, err := ask(security)
	require.NoError(t, err)
	assert.Equal(t, "store spiffe://test/store PrivacyAndIntegrity", name)
	_, err = ask(&tls.Config{RootCAs: x509.NewCertPool()})
	assert.Equal(t, codes.Unavailable, status.Code(err))
	assert.ErrorContains(t, err, "unknown authority")
}
