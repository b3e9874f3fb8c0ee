package handshake

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// The peers in this file are scripts, which stand for other releases and for broken programs.

const (
	attach = `{"attach":{"nonce":"MDEyMzQ1Njc4OWFiY2RlZg=="}}`
	failed = `{"failure":"no"}`

	// laterHello offers a transport, a feature and a first candidate that are unknown here.
	laterHello = `{"hello":{"window":4096,"host":"b","transports":["quic","shm","rdma","tcp"],"features":["warp"],"candidates":[` +
		`{"dev":"b0","link":"omni-path"},` +
		`{"dev":"b1","port":1,"link":2,"gid":"10.0.0.2","type":2,"mtu":1024},` +
		`{"dev":"b2","port":1,"link":2,"gid":"2001:db8::2","type":2,"mtu":1024}]}}`
)

func proposeRDMA(client, server int) string {
	return fmt.Sprintf(`{"proposal":{"transport":"rdma","client":%d,"server":%d}}`, client, server)
}

func (s *side) serveScript(t *testing.T, data []byte) (written []byte) {
	conn := &scriptedConn{script: bytes.NewReader(data)}
	s.serve(t.Context(), s.server(), conn)
	s.requireNoLeak(t)
	return conn.written
}

func (s *side) dialScript(t *testing.T, data []byte) (written []byte) {
	conn := &scriptedConn{script: bytes.NewReader(data)}
	s.dial(t.Context(), conn)
	s.requireNoLeak(t)
	return conn.written
}

// A released peer expects these bytes, and makes these attempts in this order unasked.
func TestVersion1HasItsGoldenConversation(t *testing.T) {
	const (
		candidate = `{"dev":"%s","port":1,"link":2,"gid":"::ffff:%s","idx":0,"type":2,"mtu":1024,"pfx":24,"reads":0,"rank":4}`
		ourAttach = `{"attach":{"gid":"::","qp":0,"psn":0,"reads":0,"conn":0,"start":0,"nonce":"ICAgICAgICAgICAgICAgYQ=="}}`
	)
	hello := func(first, second string) string {
		return `{"hello":{"window":4096,"maxMessage":100,"host":"a","network":"","user":0,"candidates":[` +
			fmt.Sprintf(candidate+","+candidate, "a0", first, "a1", second) + `]}}`
	}
	theirs := []string{hello("10.0.1.2", "10.0.0.2"), failed, failed, failed, failed, attach, `{}`}
	ours := []string{hello("10.0.0.1", "10.0.1.1"), ourAttach, ourAttach, ourAttach, ourAttach, ourAttach, `{}`}
	want := script(wire.ClientMagic, wire.Version1, ours...)[wire.GreetingSize:]

	client, server := newSide("a", "10.0.0.1", "10.0.1.1"), newSide("a", "10.0.0.1", "10.0.1.1")
	client.config.Features = wire.Features{wire.FeaturePullAhead}
	require.Equal(t, string(want), string(client.dialScript(t, script(wire.ServerMagic, wire.Version1, theirs...))[wire.GreetingSize:]))
	require.Equal(t, string(want), string(server.serveScript(t, script(wire.ClientMagic, wire.Version1, theirs...))[wire.GreetingSize:]))
	requireTransport(t, wire.TCP, client, server)
	require.Equal(t, []string{"shm", "rdma a0-a1", "rdma a1-a0", "rdma a0-a0", "tcp"}, client.tried)
	require.Equal(t, []string{"shm", "rdma a1-a0", "rdma a0-a1", "rdma a0-a0", "tcp"}, server.tried)
}

func TestAClientSkipsWhatALaterServerOffers(t *testing.T) {
	client := newSide("a", "10.0.0.1")
	written := client.dialScript(t, script(wire.ServerMagic, wire.Version2, laterHello, attach, `{}`, `{}`))
	requireTransport(t, wire.RDMA, client)
	require.Contains(t, string(written), `{"proposal":{"transport":"rdma","server":1}}`)
	require.Empty(t, client.result.Path.Features)
}

func TestATransportThatIsNotListedIsNotTried(t *testing.T) {
	client := newSide("a")
	client.dialScript(t, script(wire.ServerMagic, wire.Version2, `{"hello":{"window":4096,"host":"a","transports":["tcp"]}}`, attach, `{}`))
	requireTransport(t, wire.TCP, client)
	require.Equal(t, Rejection{wire.SHM, errNotOffered}, client.result.PassedOver[0])
}

func TestAServerFollowsTheClientsOrder(t *testing.T) {
	server := newSide("a", "10.0.0.1", "10.9.9.1")
	server.serveScript(t, script(wire.ClientMagic, wire.Version2, laterHello,
		`{"proposal":{"transport":"tcp"}}`, failed, proposeRDMA(1, 1), attach, `{}`, `{}`))
	requireTransport(t, wire.RDMA, server)
	require.Equal(t, []string{"tcp", "rdma a1-b1"}, server.tried)
}

func TestAPathThatTheServerCannotUseFailsOnlyItsAttempt(t *testing.T) {
	server := newSide("a", "10.0.0.1")
	written := server.serveScript(t, script(wire.ClientMagic, wire.Version2, laterHello,
		`{"proposal":{"transport":"shm"}}`, attach, proposeRDMA(0, 0), attach, proposeRDMA(2, 0), attach,
		`{"proposal":{"transport":"tcp","client":-7}}`, attach, `{}`))
	requireTransport(t, wire.TCP, server)
	require.Equal(t, []string{"tcp"}, server.tried)
	require.Contains(t, string(written), ErrOtherHost.Error())
	require.Equal(t, 2, strings.Count(string(written), errUnusablePair.Error()))
}

func TestAServerStopsAfterTheLastAttempt(t *testing.T) {
	server := newSide("a", "10.0.0.1")
	server.serveScript(t, script(wire.ClientMagic, wire.Version2, laterHello,
		`{"proposal":{"transport":"tcp","last":true}}`, failed, proposeRDMA(1, 0), attach, `{}`, `{}`))
	require.EqualError(t, server.err, "no transport works; not shm: the peer is on another host; "+
		"not rdma: the client did not try it; not tcp: at the peer: no")
}

func TestAServerRefusesABadProposal(t *testing.T) {
	var endless []string
	for i := range wire.MaxAttempts + 1 {
		endless = append(endless, proposeRDMA(i/3, i%3), failed)
	}
	for want, steps := range map[string][]string{
		"lacks a proposal":     {attach},
		`transport "quic"`:     {`{"proposal":{"transport":"quic"}}`},
		`transport "tcp"`:      {`{"proposal":{"transport":"tcp"}}`},
		"addresses 3 and 0":    {proposeRDMA(3, 0)},
		"addresses 0 and 3":    {proposeRDMA(0, 3)},
		"addresses -1 and 0":   {proposeRDMA(-1, 0)},
		"addresses 0 and -1":   {proposeRDMA(0, -1)},
		"on rdma twice":        {proposeRDMA(1, 0), failed, proposeRDMA(1, 0)},
		"more than 8 attempts": endless,
		"lacks a queue pair":   {proposeRDMA(1, 0), `{}`},
	} {
		server := newSide("a", "10.0.0.1", "10.0.1.1", "10.0.2.1")
		server.config.Only = wire.RDMA
		server.serveScript(t, script(wire.ClientMagic, wire.Version2, slices.Insert(steps, 0, laterHello)...))
		require.ErrorIs(t, server.err, wire.ErrProtocol, want)
		require.ErrorContains(t, server.err, want)
	}
}

// FuzzPeer gives each side a peer's steps, one to a line.
func FuzzPeer(f *testing.F) {
	f.Add(strings.Join([]string{laterHello, proposeRDMA(0, 0), failed, proposeRDMA(1, 0), attach, `{}`, `{}`}, "\n"))
	f.Add(strings.Join([]string{laterHello, `{"queued":true}`, failed, attach, `{}`}, "\n"))
	f.Add(strings.Join([]string{`{"hello":{"window":4096,"host":"a"}}`, attach, `{}`, `{}`}, "\n"))
	f.Fuzz(func(t *testing.T, lines string) {
		steps := strings.Split(lines, "\n")
		for version := wire.MinVersion; version <= wire.MaxVersion; version++ {
			client, server := newSide("a", "10.0.0.1"), newSide("a", "10.0.0.1")
			client.dialScript(t, script(wire.ServerMagic, version, steps...))
			server.serveScript(t, script(wire.ClientMagic, version, steps...))
			for _, s := range []*side{client, server} {
				require.LessOrEqual(t, len(s.tried), wire.MaxAttempts)
				require.NotEqual(t, s.err == nil, s.result == nil)
				if s.err == nil && s.result.Path.Transport == wire.RDMA {
					require.NoError(t, s.result.Path.Remote.Validate())
				}
			}
		}
	})
}
