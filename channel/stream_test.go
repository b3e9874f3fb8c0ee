//go:build linux

package channel

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/verbena-rdma/verbena/internal/noise"
)

func listenStream(t *testing.T, ep *Endpoint) net.Listener {
	t.Helper()
	ln, err := ep.ListenStream("127.0.0.1:0")
	require.NoError(t, err)
	return ln
}

func streamPair(t *testing.T, config Config) (client, server *Stream) {
	t.Helper()
	ln := listenStream(t, open(t, config))
	dialled, err := open(t, config).DialContext(testContext(t), "tcp", ln.Addr().String())
	require.NoError(t, err)
	accepted, err := ln.Accept()
	require.NoError(t, err)
	return dialled.(*Stream), accepted.(*Stream)
}

func TestStreamIsANetConn(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		ep, ln := open(t, config), listenStream(t, open(t, config))
		nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
			if c1, err = ep.DialStream(t.Context(), ln.Addr().String()); err == nil {
				c2, err = ln.Accept()
			}
			return c1, c2, func() { _, _ = c1.Close(), c2.Close() }, err
		})
	})
}

func TestStreamCarriesLargeWritesAndHalfCloses(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		const size = 6<<20 + 1
		client, server := streamPair(t, config)
		require.Equal(t, config.Transport, client.Transport())
		require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
		written := async(func() error {
			_, err := client.Write(noise.Bytes(1, size))
			return errors.Join(err, client.CloseWrite())
		})
		first := make([]byte, 7) // WriteTo then starts inside a message
		_, err := io.ReadFull(server, first)
		require.NoError(t, err)
		got := bytes.NewBuffer(first)
		n, err := server.WriteTo(got)
		require.NoError(t, errors.Join(err, <-written))
		require.Equal(t, int64(size-7), n)
		requirePattern(t, got.Bytes(), 1, size)
		_, err = client.Write([]byte{0})
		require.ErrorIs(t, err, syscall.EPIPE)

		written = async(func() error {
			_, err := server.ReadFrom(iotest.DataErrReader(iotest.HalfReader(bytes.NewReader(noise.Bytes(2, 100_000)))))
			return errors.Join(err, server.Close())
		})
		reply, err := io.ReadAll(client)
		require.NoError(t, errors.Join(err, <-written))
		requirePattern(t, reply, 2, 100_000)
		require.Zero(t, server.Stats().BytesCopied)
	})
}

func TestStreamErrorsAreThoseOfNet(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := streamPair(t, config)
		p := make([]byte, 1)
		require.NoError(t, client.SetDeadline(time.Unix(1, 0)))
		_, readErr := client.Read(p)
		_, writeErr := client.Write(p)
		for _, err := range []error{readErr, writeErr} {
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			require.True(t, err.(*net.OpError).Timeout()) //nolint:errorlint // as net/http looks at it
		}
		require.NoError(t, client.SetDeadline(time.Time{}))
		_, err := client.ReadFrom(iotest.ErrReader(os.ErrInvalid))
		require.ErrorIs(t, err, os.ErrInvalid)

		require.NoError(t, client.Close())
		_, readErr = client.Read(p)
		_, writeErr = client.Write(p)
		for _, err := range []error{readErr, writeErr, client.Close(), client.CloseWrite(), client.SetDeadline(time.Time{})} {
			require.ErrorIs(t, err, net.ErrClosed)
		}
		_, err = server.Read(p)
		require.Equal(t, io.EOF, err)
		for err = nil; err == nil; { // TCP learns of the close from the answer to a write
			_, err = server.Write(p)
		}
		require.ErrorIs(t, err, syscall.EPIPE)
		require.NoError(t, server.Close())
	})
}

func TestStreamListenerCloseWakesAcceptAndSparesConnections(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		ep := open(t, config)
		ln := listenStream(t, ep)
		client, err := ep.DialStream(testContext(t), ln.Addr().String())
		require.NoError(t, err)
		server, err := ln.Accept()
		require.NoError(t, err)
		blocked := async(func() error { _, err := ln.Accept(); return err })
		require.NoError(t, ln.Close())
		require.ErrorIs(t, <-blocked, net.ErrClosed)
		require.ErrorIs(t, ln.Close(), net.ErrClosed)
		requireEcho(t, client, server)
		_, err = ep.DialStream(testContext(t), ln.Addr().String())
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		_, err = ep.DialContext(t.Context(), "udp", ln.Addr().String())
		require.ErrorContains(t, err, "unknown network udp")
	})
}

func requireEcho(t *testing.T, from, to net.Conn) {
	t.Helper()
	written := async(func() error { _, err := from.Write(noise.Bytes(1, 100_000)); return err })
	got := make([]byte, 100_000)
	_, err := io.ReadFull(to, got)
	require.NoError(t, errors.Join(err, <-written))
	requirePattern(t, got, 1, len(got))
}

// A maskingConn changes the bytes of its socket, and inherits methods that would not.
type maskingConn struct{ *net.TCPConn }

func masked(p []byte) []byte {
	for i := range p {
		p[i] ^= 1
	}
	return p
}

func (c maskingConn) Write(p []byte) (int, error) { return c.TCPConn.Write(masked(bytes.Clone(p))) }

func (c maskingConn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	masked(p[:n])
	return n, err
}

type maskingListener struct{ *net.TCPListener }

func (l maskingListener) Accept() (net.Conn, error) {
	c, err := l.AcceptTCP()
	return maskingConn{c}, err
}

func TestAStreamNeverBypassesItsCallersWrapper(t *testing.T) {
	socket, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IP{127, 0, 0, 1}})
	require.NoError(t, err)
	ln, err := open(t, Config{}).ListenStreamOn(maskingListener{socket})
	require.NoError(t, err)
	client, err := open(t, Config{Transport: TCP, NetDial: func(context.Context, string, string) (net.Conn, error) {
		c, err := net.DialTCP("tcp", nil, socket.Addr().(*net.TCPAddr))
		return maskingConn{c}, err
	}}).DialStream(testContext(t), "")
	require.NoError(t, err)
	server, err := ln.Accept()
	require.NoError(t, err)
	_, err = io.Copy(client, iotest.HalfReader(bytes.NewReader(noise.Bytes(1, 5000))))
	require.NoError(t, errors.Join(err, client.Close()))
	got, err := io.ReadAll(server)
	require.NoError(t, err)
	requirePattern(t, got, 1, 5000)
}

func TestTLSRunsOnAStream(t *testing.T) {
	eachTransport(t, func(t *testing.T, config Config) {
		client, server := streamPair(t, config)
		pki := newPKI(t)
		clientConfig := pki.config(t, "alice")
		clientConfig.ServerName = "127.0.0.1"
		requireEcho(t, tls.Client(client, clientConfig), tls.Server(server, pki.config(t, "server")))
	})
}

func TestRollingUpgradeMixesPlainAndVerbenaPeers(t *testing.T) {
	eachSingleLink(t, func(t *testing.T, config Config) {
		upgraded := Config{PlainTCP: true}
		if config.Transport == RDMA {
			upgraded.testHooks = hooked(onHost("other"))
		}
		ep := open(t, upgraded)
		config.PlainTCP = true
		ln := listenStream(t, open(t, config))
		accept := func() net.Conn {
			c, err := ln.Accept()
			require.NoError(t, err)
			t.Cleanup(func() { _ = c.Close() })
			return c
		}

		client, err := ep.DialStream(testContext(t), ln.Addr().String())
		require.NoError(t, err)
		require.Equal(t, config.Transport, client.(*Stream).Transport())
		requireEcho(t, client, accept())

		plain, err := net.Dial("tcp", ln.Addr().String())
		require.NoError(t, err)
		defer plain.Close()
		_, err = io.WriteString(plain, "hi\n")
		require.NoError(t, err)
		line, err := bufio.NewReader(accept()).ReadString('\n')
		require.NoError(t, err)
		require.Equal(t, "hi\n", line)

		listening, err := net.Dial("tcp", ln.Addr().String())
		require.NoError(t, err)
		defer listening.Close()
		requireEcho(t, accept(), listening) // the server speaks first
	})
}

func TestDialerReachesAPlainServerOnlyIfAllowed(t *testing.T) {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) })}
	served := async(func() error { return server.Serve(socket) })
	defer func() { _, _ = server.Close(), <-served }()
	get := func(config Config) (int, error) {
		client := http.Client{Transport: &http.Transport{DialContext: open(t, config).DialContext, DisableKeepAlives: true}}
		response, err := client.Get("http://" + socket.Addr().String())
		if err != nil {
			return 0, err
		}
		return response.StatusCode, response.Body.Close()
	}
	status, err := get(Config{PlainTCP: true})
	require.NoError(t, err)
	require.Equal(t, http.StatusTeapot, status)
	for _, config := range []Config{{}, {PlainTCP: true, Transport: SHM}} {
		_, err = get(config)
		require.ErrorIs(t, err, ErrNotVerbena)
	}
}
