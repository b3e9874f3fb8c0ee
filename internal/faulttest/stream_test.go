//go:build linux

//verbena:rdma TestAnHTTPTimeout|TestBytesOutlive|TestBothEndsWrite|TestATruncatedFile

package faulttest

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/noise"
)

func requireBytes(t *testing.T, got []byte, seed, n int) {
	t.Helper()
	require.Equal(t, n, len(got))
	require.True(t, noise.Matches(got, seed), "wrong bytes")
}

func TestAnHTTPTimeoutOnAFrozenServerIsNotHeldUpByClose(t *testing.T) {
	each(t, streamMedia(), func(t *testing.T, m medium) {
		server := startPeer(t, nil, nil, "http", m, "127.0.0.1:0")
		url := "http://" + server.line(t)
		closed := make(chan error, 1)
		dial := m.network(t, patient).dial
		client := http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := dial(ctx, network, address)
			return &reportingConn{Conn: c, closed: closed}, err
		}}}
		get := func() error {
			response, err := client.Get(url)
			if err != nil {
				return err
			}
			return response.Body.Close()
		}
		require.NoError(t, get())
		server.freeze(t)
		client.Timeout = 200 * time.Millisecond
		require.ErrorIs(t, await(t, async(get)), context.DeadlineExceeded)
		require.NoError(t, await(t, closed))
	})
}

// A reportingConn tells when its first Close has returned.
type reportingConn struct {
	net.Conn
	once   sync.Once
	closed chan<- error
}

func (c *reportingConn) Close() error {
	err := c.Conn.Close()
	c.once.Do(func() { c.closed <- err })
	return err
}

func TestCloseDoesNotWaitForAFrozenPeerThatHasEveryByte(t *testing.T) {
	each(t, slices.Concat([]medium{goTCP}, nativeMedia), func(t *testing.T, m medium) {
		server := startPeer(t, nil, nil, "http", m, "127.0.0.1:0")
		c := m.network(t, patient).dialTo(t, "tcp", server.line(t))
		server.freeze(t)
		_, err := c.Write(make([]byte, 50_000))
		require.NoError(t, err)
		require.NoError(t, await(t, async(c.Close)))
	})
}

func TestCloseAfterATimeoutLeavesDeliveryToTheBackground(t *testing.T) {
	each(t, softMedia, func(t *testing.T, m medium) {
		from := m.network(t, patient)
		client, server := connectStreams(t, from, m.network(t, patient))
		const size = 4000 // a peer without a shared receive queue has room for this from the start
		from.node.faults.StallLink()
		_, err := client.Write(noise.Bytes(1, size))
		require.NoError(t, errors.Join(err, client.SetReadDeadline(time.Now())))
		_, err = client.Read(make([]byte, 1))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, await(t, async(client.Close)))
		require.Equal(t, 1, from.node.Stats().Conns[m.transport])

		from.node.faults.RestoreLink()
		got, err := io.ReadAll(server)
		require.NoError(t, err)
		requireBytes(t, got, 1, size)
		require.NoError(t, from.node.Shutdown(bounded(t)), "which waits until no connection is left")
	})
}

// An opaqueConn has only the methods of net.Conn, so a stream on it is not the bare socket.
type opaqueConn struct{ net.Conn }

func TestCloseOnASlowLinkDeliversEverything(t *testing.T) {
	const size, perSecond = 3 << 20, 1 << 20
	brief := setup{Config: channel.Config{Linger: time.Second, Window: 512 << 10}}
	opaque := brief
	opaque.NetDial = func(ctx context.Context, network, address string) (net.Conn, error) {
		c, err := new(net.Dialer).DialContext(ctx, network, address)
		return opaqueConn{c}, err
	}
	checkLeaks(t)
	for name, c := range map[string]struct {
		medium
		setup
	}{"go": {goTCP, brief}, "tcp": {nativeMedia[1], brief}, "framed tcp": {nativeMedia[1], opaque}, "soft tcp": {softMedia[1], brief}} {
		defer inBackground(t, name, func(t *testing.T) {
			ln := c.network(t, c.setup).listenAt(t, "tcp", "127.0.0.1:0")
			proxy := startProxy(t, ln.Addr().String(), limitRate(perSecond))
			client := c.network(t, c.setup).dialTo(t, "tcp", proxy)
			written := async(func() error {
				_, err := client.Write(noise.Bytes(1, size))
				return errors.Join(err, client.Close())
			})
			got, err := io.ReadAll(acceptStream(t, ln))
			require.NoError(t, errors.Join(err, <-written))
			requireBytes(t, got, 1, size)
		})()
	}
}

func TestBytesOutliveAWriterThatExits(t *testing.T) {
	each(t, streamMedia(), func(t *testing.T, m medium) {
		for _, role := range []string{"write and close", "write"} {
			if role == "write" && m.transport == channel.RDMA {
				continue // a NIC drops what it has not sent when its process exits
			}
			ln := m.network(t, patient).listenAt(t, "tcp", "127.0.0.1:0")
			require.NoError(t, startPeer(t, nil, nil, role, m, ln.Addr().String()).Wait())
			got, err := io.ReadAll(acceptStream(t, ln))
			requireBytes(t, got, 1, smallWrites*smallWrite)
			require.True(t, err == nil || role == "write" && errors.Is(err, syscall.ECONNRESET), "%v", err)
		}
	})
}

func TestNoWriteIsHeldBackForLaterOnes(t *testing.T) {
	each(t, localMedia, func(t *testing.T, m medium) {
		client, _ := connectStreams(t, m.network(t, setup{}), m.network(t, setup{}))
		for i := range uint64(smallWrites) {
			_, err := client.Write(make([]byte, smallWrite))
			require.NoError(t, err)
			require.Greater(t, client.(*channel.Stream).Stats().Doorbells, i)
		}
	})
}

func TestBothEndsWriteMegabytesBeforeTheyRead(t *testing.T) {
	const size = 2 << 20
	each(t, streamMedia(), func(t *testing.T, m medium) {
		client, server := connectStreams(t, m.network(t, setup{}), m.network(t, setup{}))
		for seed, c := range []net.Conn{client, server} {
			require.NoError(t, await(t, async(func() error { _, err := c.Write(noise.Bytes(seed, size)); return err })))
		}
		for seed, c := range []net.Conn{server, client} {
			got := make([]byte, size)
			_, err := io.ReadFull(c, got)
			require.NoError(t, err)
			requireBytes(t, got, seed, size)
		}
	})
}

func TestClientsThatStallWithinAMessageHoldUpNoOther(t *testing.T) {
	const stalled, passes = 520, 32 << 10
	each(t, nativeMedia[1:], func(t *testing.T, m medium) {
		server, clients, ctx := m.open(t, patient), m.open(t, patient), bounded(t)
		var stalls sync.WaitGroup
		stalls.Add(stalled)
		proxy := startProxy(t, server.address(), func(passed, n int) {
			if passed < passes && passed+n >= passes {
				stalls.Done()
				<-t.Context().Done()
			}
		})
		for range stalled {
			c, err := clients.Dial(ctx, proxy)
			require.NoError(t, err)
			require.NoError(t, send(ctx, c, 0, 64<<10))
			_, err = server.listener.Accept(ctx)
			require.NoError(t, err)
		}
		stalls.Wait()
		healthy, healthyPeer := connect(t, clients, server)
		once(everyPath...).exchange(t, healthy, healthyPeer)
	})
}

// mapFile maps a new file of n bytes, and returns a function that truncates it.
func mapFile(t *testing.T, n int) (memory []byte, truncate func()) {
	file, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	require.NoError(t, unix.Ftruncate(file, int64(n)))
	memory, err = unix.Mmap(file, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, errors.Join(unix.Munmap(memory), unix.Close(file))) })
	return memory, func() { require.NoError(t, unix.Ftruncate(file, 0)) }
}

func TestATruncatedFileIsAnErrorAsForWrite(t *testing.T) {
	sizes := []int{100, 512, 32 << 10, 1 << 20}
	each(t, streamMedia(), func(t *testing.T, m medium) {
		memory, truncate := mapFile(t, 1<<20)
		stream, _ := connectStreams(t, m.network(t, setup{}), m.network(t, setup{}))
		truncate()
		for _, size := range sizes {
			_, err := stream.Write(memory[:size])
			require.ErrorIs(t, err, syscall.EFAULT)
		}
	})
	each(t, anyMedia(), func(t *testing.T, m medium) {
		memory, truncate := mapFile(t, 1<<20)
		a := m.open(t, setup{})
		client, server := connect(t, a, m.open(t, setup{}))
		region, err := a.Register(memory)
		require.NoError(t, err)
		truncate()
		for _, size := range sizes {
			b, err := region.Buffer(0, size)
			require.NoError(t, err)
			require.ErrorIs(t, client.Send(bounded(t), b), syscall.EFAULT)
		}
		require.NoError(t, region.Close())
		requireWorking(t, client, server)
	})
}

func TestAFileThatIsTruncatedUnderAGrantEndsOnlyThatConnection(t *testing.T) {
	each(t, nativeMedia, func(t *testing.T, m medium) {
		memory, truncate := mapFile(t, 1<<20)
		a, b, ctx := m.open(t, setup{}), m.open(t, setup{}), bounded(t)
		region, err := b.Register(memory)
		require.NoError(t, err)
		whole, err := region.Buffer(0, len(memory))
		require.NoError(t, err)
		defer whole.Release()
		var clients, servers [5]*channel.Conn
		var remotes [5]channel.Remote
		for i := range remotes {
			clients[i], servers[i] = connect(t, a, b)
			grant, err := servers[i].Grant(ctx, whole, channel.AllowRead|channel.AllowWrite|channel.AllowAtomic)
			require.NoError(t, err)
			remotes[i], err = clients[i].OpenGrant(ctx, grant.Token())
			require.NoError(t, err)
		}
		truncate()
		for i, remote := range remotes {
			client, server := clients[i], servers[i]
			short, long := hold(t, client, 0, 100), hold(t, client, 0, len(memory))
			futures, err := client.Post(ctx, nil, []channel.Op{
				channel.ReadOp(short, remote), channel.ReadOp(long, remote),
				channel.WriteOp(short, remote), channel.WriteOp(long, remote), channel.FetchAddOp(remote, 1),
			}[i])
			require.NoError(t, err)
			_, err = futures[0].Wait(ctx)
			requireLoss(t, err)
			requireLoss(t, ending(t, server))
		}
		client, server := connect(t, a, b)
		requireWorking(t, client, server)
	})
}

func TestStreamsRunOnUnixSocketsAndCanCloseTheirReadingSide(t *testing.T) {
	each(t, streamMedia(), func(t *testing.T, m medium) {
		for kind, address := range map[string]string{"unix": filepath.Join(sharedFolder(t), "socket"), "tcp": "127.0.0.1:0"} {
			ln := m.network(t, setup{}).listenAt(t, kind, address)
			client, server := m.network(t, setup{}).dialTo(t, kind, ln.Addr().String()), acceptStream(t, ln)
			blocked := async(func() error { _, err := client.Read(make([]byte, 1)); return err })
			require.NoError(t, client.(interface{ CloseRead() error }).CloseRead())
			require.Equal(t, io.EOF, await(t, blocked))
			_, err := client.Write(noise.Bytes(1, 5000))
			require.NoError(t, errors.Join(err, client.Close()))
			got, err := io.ReadAll(server)
			require.NoError(t, err)
			requireBytes(t, got, 1, 5000)
		}
	})
}

// A bareMinimum is a connection that has no deadlines and no addresses.
type bareMinimum struct{ net.Conn }

func (bareMinimum) LocalAddr() net.Addr              { return nil }
func (bareMinimum) RemoteAddr() net.Addr             { return nil }
func (bareMinimum) SetDeadline(time.Time) error      { return errors.ErrUnsupported }
func (bareMinimum) SetReadDeadline(time.Time) error  { return errors.ErrUnsupported }
func (bareMinimum) SetWriteDeadline(time.Time) error { return errors.ErrUnsupported }

// A pipeListener accepts in-memory connections that have no buffer.
type pipeListener struct {
	conns  chan net.Conn
	closed chan struct{}
	close  sync.Once
}

func (l *pipeListener) Addr() net.Addr { return nil }

func (l *pipeListener) Close() error {
	l.close.Do(func() { close(l.closed) })
	return nil
}

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) dial(context.Context, string, string) (net.Conn, error) {
	near, far := net.Pipe()
	l.conns <- bareMinimum{far}
	return bareMinimum{near}, nil
}

func TestHTTPRunsOnTheLeastThatItAsksOfAListener(t *testing.T) {
	each(t, streamMedia(), func(t *testing.T, m medium) {
		pipes := &pipeListener{conns: make(chan net.Conn), closed: make(chan struct{})}
		ln, err := m.network(t, setup{}).listen(pipes)
		require.NoError(t, err)
		dial := m.network(t, setup{Config: channel.Config{NetDial: pipes.dial}}).dial
		if m == goTCP {
			dial = pipes.dial
		}
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(noise.Bytes(1, 300_000)) })}
		served := async(func() error { return server.Serve(ln) })
		client := http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
		response, err := client.Get("http://pipe")
		require.NoError(t, err)
		got, err := io.ReadAll(response.Body)
		require.NoError(t, errors.Join(err, response.Body.Close(), server.Close()))
		requireBytes(t, got, 1, 300_000)
		require.ErrorIs(t, await(t, served), http.ErrServerClosed)
	})
}
