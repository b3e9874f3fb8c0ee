package handshake

import (
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/wire"
)

func nativeSide(host string) *side {
	s := newSide(host)
	s.config.Features = wire.Features{wire.FeatureNativeSHM, wire.FeatureNativeTCP, wire.FeatureBareStream}
	return s
}

func socketPair(t *testing.T) (near, far net.Conn) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	near, err = net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	far, err = ln.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return near, far
}

// An answerCounter counts the writes of a server, for each of which its client has waited.
type answerCounter struct {
	net.Conn
	answers int
}

func (c *answerCounter) Write(p []byte) (int, error) {
	c.answers++
	return c.Conn.Write(p)
}

func TestANativeTransportTakesOneOrTwoRoundTrips(t *testing.T) {
	for name, c := range map[string]struct {
		host, fault string
		want        wire.Transport
		roundTrips  int
	}{
		"same host":       {"a", "", wire.SHM, 2},
		"another host":    {"b", "", wire.TCP, 1},
		"failure to meet": {"a", "prepare native shm", wire.TCP, 1},
	} {
		t.Run(name, func(t *testing.T) {
			client, server := nativeSide(c.host), nativeSide("a")
			client.faults = map[string]bool{c.fault: true}
			near, far := socketPair(t)
			counter := &answerCounter{Conn: far}
			shakeOver(t, client, near, server, counter)
			requireTransport(t, c.want, client, server)
			require.Equal(t, c.roundTrips, counter.answers)
			require.Equal(t, client.result.Path.Ours, server.result.Path.Theirs)
			require.Equal(t, client.result.Path.Theirs, server.result.Path.Ours)
			if c.want == wire.SHM {
				require.Equal(t, []byte("a"), client.result.Path.Meeting)
				require.Equal(t, client.attempts[0].Join(), server.attempts[0].joined)
			}
		})
	}
}

func TestEitherSideLearnsWhyMemoryWasNotShared(t *testing.T) {
	for _, c := range []struct{ client, server string }{{"prepare native shm", ""}, {"", "prepare native shm"}, {"", "meeting"}} {
		for _, only := range []wire.Transport{"", wire.SHM} {
			client, server := nativeSide("a"), nativeSide("a")
			client.config.Only, client.faults, server.faults = only, map[string]bool{c.client: true}, map[string]bool{c.server: true}
			shake(t, client, server)
			for _, s := range []*side{client, server} {
				reason := s.err
				if only == "" {
					requireTransport(t, wire.TCP, s)
					reason = s.result.PassedOver[0].Err
				}
				require.ErrorContains(t, reason, errInjected.Error())
			}
		}
	}
}

func TestOnlyAKnownAndDifferentBootRulesOutAMeeting(t *testing.T) {
	for name, c := range map[string]struct {
		edit func(client, server *Config)
		want wire.Transport
	}{
		"another boot":         {func(_, _ *Config) {}, wire.TCP},
		"one folder":           {func(client, _ *Config) { client.Folder = true }, wire.TCP},
		"two folders":          {func(client, server *Config) { client.Folder, server.Folder = true, true }, wire.SHM},
		"no boot id":           {func(_, server *Config) { server.Host.Boot = unknownBoot }, wire.SHM},
		"another user and net": {func(client, _ *Config) { client.Host = Host{"b", "other", 7} }, wire.SHM},
	} {
		t.Run(name, func(t *testing.T) {
			client, server := nativeSide("a"), nativeSide("b")
			c.edit(&client.config, &server.config)
			shake(t, client, server)
			requireTransport(t, c.want, client, server)
		})
	}
}

func TestAStreamIsBareOnlyOnASocketWithNothingRoundIt(t *testing.T) {
	for name, bare := range map[string]bool{"socket": true, "wrapped": false, "TLS": false, "messages": false} {
		client, server := nativeSide("a"), nativeSide("b")
		client.config.Stream, server.config.Stream = name != "messages", name != "messages"
		near, far := socketPair(t)
		switch name {
		case "wrapped":
			far = struct{ *net.TCPConn }{far.(*net.TCPConn)}
		case "TLS":
			client.config.TLS = selfSigned(t)
			server.config.TLS = client.config.TLS
		}
		shakeOver(t, client, near, server, far)
		requireTransport(t, wire.TCP, client, server)
		for _, s := range []*side{client, server} {
			require.Equal(t, bare, s.result.Path.Features.Has(wire.FeatureBareStream), name)
		}
	}
}

// A timelessConn has no deadlines.
type timelessConn struct{ net.Conn }

func (timelessConn) SetDeadline(time.Time) error { return os.ErrNoDeadline }

func TestAHandshakeTimesOutOnAConnectionWithoutDeadlines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := nativeSide("a")
		near, _ := pipe(t)
		client.dial(t.Context(), timelessConn{near})
		require.ErrorIs(t, client.err, os.ErrDeadlineExceeded)
	})
}
