package handshake

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"math/big"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// eachVersion runs a test on a fake clock for each version. The test gives the version to either side.
func eachVersion(t *testing.T, test func(t *testing.T, version wire.Version)) {
	for version := wire.MinVersion; version <= wire.MaxVersion; version++ {
		t.Run(fmt.Sprint("version ", version), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { test(t, version) })
		})
	}
}

func TestTheBestTransportIsChosenAndTheOthersExplained(t *testing.T) {
	eachVersion(t, func(t *testing.T, version wire.Version) {
		otherUser, otherNetwork := newSide("a"), newSide("a")
		otherUser.config.Host.User, otherNetwork.config.Host.Network = 7, "other"
		for _, c := range []struct {
			client     *side
			want       wire.Transport
			passedOver []error
		}{
			{newSide("a", "10.0.0.2"), wire.SHM, nil},
			{newSide("b", "10.0.0.2"), wire.RDMA, []error{ErrOtherHost}},
			{newSide("b", "2001:db8::2"), wire.TCP, []error{ErrOtherHost, errNoCommonFabric}},
			{otherUser, wire.TCP, []error{ErrOtherUser, driver.ErrNoDevice}},
			{otherNetwork, wire.TCP, []error{ErrOtherNetwork, driver.ErrNoDevice}},
		} {
			client, server := c.client, newSide("a", "10.0.0.1")
			server.config.MaxVersion, server.config.Limits = version, Limits{Window: 8192, MaxMessage: 5}
			shake(t, client, server)
			requireTransport(t, c.want, client, server)
			require.Len(t, client.result.PassedOver, len(c.passedOver))
			for i, reason := range c.passedOver {
				require.Equal(t, Rejection{transports[i], reason}, client.result.PassedOver[i])
				require.ErrorContains(t, server.result.PassedOver[i].Err, reason.Error())
			}
			for s, peer := range map[*side]*side{client: server, server: client} {
				require.Equal(t, peer.config.Limits, s.result.Path.Peer)
				require.Equal(t, peer.result.Path.Local, s.result.Path.Remote)
				require.Equal(t, peer.attempts[0].Attach(), s.attempts[0].theirs)
				require.Equal(t, c.want != wire.TCP, s.attempts[0].probed)
				require.Nil(t, s.result.TLS)
			}
		}
	})
}

func TestAFailureOnEitherSideMovesBothToTheNextAttempt(t *testing.T) {
	eachVersion(t, func(t *testing.T, version wire.Version) {
		for _, call := range []string{"prepare", "connect", "probe"} {
			client, server := newSide("a", "10.0.0.1", "10.0.1.1"), newSide("b", "10.0.1.2", "10.0.0.2")
			client.config.MaxVersion = version
			client.candidates[0].Gbps, server.candidates[1].Gbps = 100, 100 // or the two subnets would take turns
			client.faults = map[string]bool{call + " rdma a0-b1": true, call + " rdma a0-b0": true}
			server.faults = map[string]bool{call + " rdma b0-a1": true}
			shake(t, client, server)
			requireTransport(t, wire.TCP, client, server)
			require.Equal(t, []string{"rdma a0-b1", "rdma a1-b0", "rdma a0-b0", "tcp"}, client.tried)
			require.Equal(t, []string{"rdma b1-a0", "rdma b0-a1", "rdma b0-a0", "tcp"}, server.tried)
			require.Equal(t, [2]int{3, 3}, [2]int{client.invalidations, server.invalidations})
			require.Regexp(t, `^from a0:1 .* to b1:1 .*\): (injected|a probe)`, client.result.PassedOver[1].Err.Error())
			require.Regexp(t, `^from b1:1 .* to a0:1 .*\): at the peer: `, server.result.PassedOver[1].Err.Error())
		}
	})
}

func TestAProbeGetsLongerWhenNothingFollows(t *testing.T) {
	eachVersion(t, func(t *testing.T, version wire.Version) {
		for only, limit := range map[wire.Transport]time.Duration{"": time.Second, wire.RDMA: 5 * time.Second} {
			client, server := newSide("a", "10.0.0.1"), newSide("b", "10.0.0.2")
			client.config.Only, client.config.MaxVersion = only, version
			server.faults = map[string]bool{"probe rdma b0-a0": true}
			began := time.Now()
			shake(t, client, server)
			require.Equal(t, limit, time.Since(began))
			reason := server.err
			if only == "" {
				requireTransport(t, wire.TCP, client, server)
				reason = server.result.PassedOver[1].Err
			}
			require.ErrorIs(t, reason, syscall.ETIMEDOUT)
			require.ErrorContains(t, reason, fmt.Sprint("a probe message got no answer within ", limit))
		}
	})
}

func TestBothSidesSayWhyNoTransportWorks(t *testing.T) {
	eachVersion(t, func(t *testing.T, version wire.Version) {
		client, server := newSide("a"), newSide("a")
		client.config.Only, server.config.Only, server.config.MaxVersion = wire.SHM, wire.TCP, version
		shake(t, client, server)
		require.EqualError(t, client.err, "no transport works; not shm: at the peer: the transport is set to tcp")
		require.EqualError(t, server.err, "no transport works; not tcp: at the peer: the transport is set to shm")
	})
}

func TestAFeatureIsAgreedOnlyIfBothOfferItInVersion2(t *testing.T) {
	pullAhead := wire.Features{wire.FeaturePullAhead}
	for _, c := range []struct {
		client, server wire.Features
		version        wire.Version
		want           wire.Features
	}{
		{wire.Features{"warp", wire.FeaturePullAhead}, pullAhead, wire.Version2, pullAhead},
		{pullAhead, nil, wire.Version2, nil},
		{nil, pullAhead, wire.Version2, nil},
		{pullAhead, pullAhead, wire.Version1, nil},
	} {
		client, server := newSide("a"), newSide("b")
		client.config.Features, server.config.Features, server.config.MaxVersion = c.client, c.server, c.version
		shake(t, client, server)
		requireTransport(t, wire.TCP, client, server)
		for _, s := range []*side{client, server} {
			require.Equal(t, c.version, s.result.Path.Version)
			require.Equal(t, c.want, s.result.Path.Features)
		}
	}
}

// A turnCounter counts the answers that its user gets to what it has written.
type turnCounter struct {
	net.Conn
	wrote atomic.Bool
	turns int
}

func (c *turnCounter) Write(p []byte) (int, error) {
	c.wrote.Store(true)
	return c.Conn.Write(p)
}

func (c *turnCounter) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.wrote.Swap(false) {
		c.turns++
	}
	return n, err
}

func TestEachVersionTakesFiveRoundTrips(t *testing.T) {
	eachVersion(t, func(t *testing.T, version wire.Version) {
		client, server := newSide("a", "10.0.0.1"), newSide("b", "10.0.0.2")
		client.config.MaxVersion = version
		near, far := pipe(t)
		counter := &turnCounter{Conn: near}
		shakeOver(t, client, counter, server, far)
		requireTransport(t, wire.RDMA, client, server)
		require.Equal(t, 5, counter.turns)
	})
}

func TestARefusedClientIsToldWhy(t *testing.T) {
	client, server := newSide("a"), newSide("a")
	server.refusal = errInjected
	shake(t, client, server)
	require.EqualError(t, client.err, "at the peer: injected")
	require.ErrorIs(t, server.err, errInjected)
	require.Empty(t, server.tried)
}

func TestEndingTheContextDiscardsTheAttemptAndClosesTheSocket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, server := newSide("a"), newSide("a")
		client.faults = map[string]bool{"probe shm": true}
		near, far := pipe(t)
		ctx, cancel := context.WithCancel(t.Context())
		dialled := start(func() { client.dial(ctx, near) })
		served := start(func() { server.serve(t.Context(), server.server(), far) })
		synctest.Wait()
		cancel()
		dialled()
		served()
		require.ErrorIs(t, client.err, context.Canceled)
		require.Error(t, server.err)
		_, err := near.Read(nil)
		require.ErrorIs(t, err, io.ErrClosedPipe)
		client.requireNoLeak(t)
		server.requireNoLeak(t)
	})
}

// requireCarries checks that bytes pass between two sockets long after any deadline of the handshake.
func requireCarries(t *testing.T, from, to net.Conn, sent, want string) {
	t.Helper()
	time.Sleep(time.Hour) // on the fake clock
	defer start(func() { _, _ = io.WriteString(from, sent) })()
	got := make([]byte, len(want))
	_, err := io.ReadFull(to, got)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func selfSigned(t *testing.T) *tls.Config {
	public, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), DNSNames: []string{"peer"}, NotAfter: time.Now().Add(24 * time.Hour)}
	der, err := x509.CreateCertificate(nil, template, template, public, key)
	require.NoError(t, err)
	certificate, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(certificate)
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}, RootCAs: roots, ServerName: "peer"}
}

func TestTheSocketStaysInsideTLSOnlyOnTCP(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := selfSigned(t)
		for host, transport := range map[string]wire.Transport{"a": wire.SHM, "b": wire.TCP} {
			client, server := newSide("a"), newSide(host)
			client.config.TLS, server.config.TLS = config, config
			shake(t, client, server)
			requireTransport(t, transport, client, server)
			require.Equal(t, []string{"peer"}, client.result.TLS.PeerCertificates[0].DNSNames)
			_, encrypted := client.result.Socket.(*tls.Conn)
			require.Equal(t, transport == wire.TCP, encrypted)
			requireCarries(t, client.result.Socket, server.result.Socket, "data", "data")
		}
	})
}

func TestAPlainClientKeepsItsFirstBytes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, first := range []string{"GET /", "\x89VER", ""} {
			server := newSide("a")
			server.config.Stream, server.config.PlainTCP = true, true
			near, far := pipe(t)
			written := start(func() { _, _ = io.WriteString(near, first) })
			server.serve(t.Context(), server.server(), far)
			written()
			require.NoError(t, server.err)
			require.True(t, server.result.Plain)
			requireCarries(t, near, server.result.Socket, "more", first+"more")
		}
	})
}

func TestASilentServerIsPlainOnlyIfTCPIsAllowed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for only, want := range map[wire.Transport]string{
			"":        "the server is a plain one: the peer stalled for 1s in the handshake",
			wire.RDMA: "the peer stalled for 10s in the handshake",
		} {
			client := newSide("a")
			client.config.Stream, client.config.PlainTCP, client.config.Only = true, true, only
			near, far := pipe(t)
			drained := start(func() { _, _ = io.Copy(io.Discard, far) })
			client.dial(t.Context(), near)
			drained()
			require.EqualError(t, client.err, want)
			require.ErrorIs(t, client.err, os.ErrDeadlineExceeded)
		}
	})
}
