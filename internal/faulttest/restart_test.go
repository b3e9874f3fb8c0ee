//go:build linux

//verbena:rdma TestAListeningSocket|TestClientsInTheirHandshake|TestADialThatIsHungUp|TestHealthChecks|TestClientsThatHangUp

package faulttest

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/handovertest"
)

func TestAListeningSocketPassesBetweenStreamServers(t *testing.T) {
	each(t, streamMedia(), func(t *testing.T, m medium) {
		clients, servers := m.network(t, setup{}), m.network(t, setup{})
		handovertest.Run(t, rounds(30, 300), func(socket net.Listener) func() {
			ln, err := servers.listen(socket)
			require.NoError(t, err)
			var serving sync.WaitGroup
			serving.Go(func() {
				for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
					serving.Go(func() {
						_, err := io.CopyN(struct{ io.Writer }{c}, c, 1)
						assert.NoError(t, errors.Join(err, c.Close()))
					})
				}
			})
			return func() {
				assert.NoError(t, ln.Close())
				serving.Wait()
			}
		}, func(address string) error {
			c, err := clients.dial(bounded(t), "tcp", address)
			if err != nil {
				return err
			}
			_, writeErr := c.Write([]byte{1})
			_, readErr := io.ReadFull(c, make([]byte, 1))
			return errors.Join(writeErr, readErr, c.Close())
		})
	})
}

func TestAListeningSocketPassesBetweenMessageServers(t *testing.T) {
	each(t, userMedia(), func(t *testing.T, m medium) {
		clients, servers, ctx := m.open(t, setup{}), m.open(t, setup{}), bounded(t)
		handovertest.Run(t, rounds(30, 300), func(socket net.Listener) func() {
			ln, err := servers.ListenOn(socket)
			require.NoError(t, err)
			var serving sync.WaitGroup
			serving.Go(func() {
				for c, err := ln.Accept(ctx); err == nil; c, err = ln.Accept(ctx) {
					serving.Go(func() { echo(c) })
				}
			})
			return func() {
				assert.NoError(t, ln.Shutdown(ctx))
				serving.Wait()
			}
		}, func(address string) error {
			c, err := clients.Dial(ctx, address)
			if err != nil {
				return err
			}
			return errors.Join(once(1).echoed(ctx, c), c.Close())
		})
	})
}

// A watchedSocket tells of each client that it accepts, and of its Close.
type watchedSocket struct {
	net.Listener
	accepted chan struct{}
	closed   func()
}

func (s watchedSocket) Accept() (net.Conn, error) {
	c, err := s.Listener.Accept()
	if err == nil {
		s.accepted <- struct{}{}
	}
	return c, err
}

func (s watchedSocket) Close() error {
	defer s.closed()
	return s.Listener.Close()
}

// Once its Shutdown has begun, net/http serves no connection that Accept returns.
func TestClientsInTheirHandshakeMoveOnFromAnHTTPServerThatShutsDown(t *testing.T) {
	const clients = 8
	each(t, userMedia(), func(t *testing.T, m medium) {
		socket := handovertest.Listen(t)
		servers := m.open(t, setup{})
		serve := func(socket net.Listener) *http.Server {
			ln, err := servers.ListenStreamOn(socket)
			require.NoError(t, err)
			server := &http.Server{Handler: http.NotFoundHandler()}
			served := async(func() error { return server.Serve(ln) })
			t.Cleanup(func() { _, _ = server.Close(), <-served })
			return server
		}
		closing, closed := context.WithCancel(t.Context())
		watched := watchedSocket{socket.Inherit(t), make(chan struct{}, clients+1), closed}
		old := serve(watched)

		var hold atomic.Bool
		dial := m.network(t, setup{Config: channel.Config{NetDial: func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := new(net.Dialer).DialContext(ctx, network, address)
			if hold.Load() {
				<-closing.Done()
			}
			return c, err
		}}}).dial
		client := http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
		get := func() error {
			response, err := client.Get("http://" + socket.Address)
			if err != nil {
				return err
			}
			return response.Body.Close()
		}
		require.NoError(t, get())
		<-watched.accepted
		hold.Store(true)
		var results []<-chan error
		for range clients {
			results = append(results, async(get))
			await(t, watched.accepted)
		}
		serve(socket.Inherit(t))
		require.NoError(t, old.Shutdown(bounded(t)))
		for _, result := range results {
			require.NoError(t, await(t, result))
		}
		require.Zero(t, servers.Stats().HandshakesFailed)
	})
}

func TestADialThatIsHungUpOnAtAnyStepTriesAgain(t *testing.T) {
	each(t, userMedia(), func(t *testing.T, m medium) {
		b := m.open(t, setup{})
		for writes, cut := 0, true; cut; writes++ {
			var first *hangingUp
			config := channel.Config{NetDial: func(ctx context.Context, network, address string) (net.Conn, error) {
				c, err := new(net.Dialer).DialContext(ctx, network, address)
				if err == nil && first == nil {
					first = &hangingUp{Conn: c, writesLeft: writes}
					return first, nil
				}
				return c, err
			}}
			client, server := connect(t, m.open(t, setup{Config: config}), b)
			cut = first.hungUp.Load()
			require.True(t, cut || writes > 1)
			first.spared.Store(true)
			requireWorking(t, client, server)
		}
	})
}

// A hangingUp is a connection that both ends find closed when its client has written a number of times.
type hangingUp struct {
	net.Conn
	writesLeft     int
	hungUp, spared atomic.Bool
}

func (c *hangingUp) Write(p []byte) (int, error) {
	if c.writesLeft--; c.writesLeft < 0 && !c.spared.Load() {
		c.hungUp.Store(true)
		_ = c.Conn.(*net.TCPConn).CloseWrite() // the write then fails
	}
	return c.Conn.Write(p)
}

func TestHealthChecksAreNeitherLoggedNorCounted(t *testing.T) {
	each(t, userMedia(), func(t *testing.T, m medium) {
		logger := slog.New(slog.NewTextHandler(writerFunc(func(line []byte) { t.Errorf("logged %s", line) }), &slog.HandlerOptions{Level: slog.LevelWarn}))
		b := m.open(t, setup{Config: channel.Config{Logger: logger}})
		for i := range 200 {
			c, err := net.Dial("tcp", b.address())
			require.NoError(t, err)
			if i%2 == 0 {
				require.NoError(t, c.(*net.TCPConn).SetLinger(0)) // a reset, as the kubelet and HAProxy send
			}
			require.NoError(t, c.Close())
		}
		client, server := connect(t, m.open(t, setup{}), b)
		require.NoError(t, errors.Join(client.Close(), server.Close(), b.listener.Shutdown(bounded(t))))
		require.Zero(t, b.Stats().HandshakesFailed)
	})
}

// With HandshakeTimeout at an hour, a handshake that did not notice its client's end would keep its place for the
// rest of the test.
func TestClientsThatHangUpInTheHandshakeKeepNoPlace(t *testing.T) {
	each(t, userMedia(), func(t *testing.T, m medium) {
		b := m.open(t, setup{Config: channel.Config{HandshakeTimeout: time.Hour, MaxHandshakes: 1}})
		for writes, cut := 1, true; cut; writes++ {
			ctx, cancel := context.WithCancel(bounded(t))
			config := channel.Config{NetDial: func(ctx context.Context, network, address string) (net.Conn, error) {
				c, err := new(net.Dialer).DialContext(ctx, network, address)
				return &quitting{Conn: c, writesLeft: writes, quit: cancel}, err
			}}
			_, err := m.open(t, setup{Config: config}).Dial(ctx, b.address())
			cut = ctx.Err() != nil
			require.True(t, cut || err == nil && writes > 2, "%v", err)
			cancel()
			client, server := connect(t, m.open(t, setup{}), b)
			requireWorking(t, client, server)
		}
		go func() {
			for c, err := b.listener.Accept(t.Context()); err == nil; c, err = b.listener.Accept(t.Context()) {
				c.Abort()
			}
		}()
		require.NoError(t, b.listener.Shutdown(bounded(t)), "which waits for every handshake")
	})
}

// A quitting is a connection whose client gives up after a number of writes.
type quitting struct {
	net.Conn
	writesLeft int
	quit       func()
}

func (c *quitting) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if c.writesLeft--; c.writesLeft == 0 {
		c.quit()
	}
	return n, err
}
