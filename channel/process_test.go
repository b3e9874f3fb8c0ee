//go:build linux

package channel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/noise"
)

const (
	roleVariable    = "VERBENA_TEST_ROLE"
	addressVariable = "VERBENA_TEST_ADDRESS"
	idleVariable    = "VERBENA_TEST_IDLE"
)

// playRole is the main function of a second process, which is configured by its environment.
func playRole(role string) int {
	ctx := context.Background()
	ep, err := Open(lessen(Config{}))
	var c *Conn
	if err == nil {
		c, err = ep.Dial(ctx, os.Getenv(addressVariable))
	}
	switch {
	case err != nil:
	case role == "exchange":
		err = errors.Join(exchange(ctx, c), ep.Close())
	case role == "leave": // exits as soon as Close returns
		for i := 0; i < parting && err == nil; i++ {
			err = c.SendBytes(ctx, noise.Bytes(i, partingSize(i)))
		}
		err = errors.Join(err, c.Close())
	case role == "idle":
		err = holdIdle(ctx, ep, c)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, role+":", err)
		return 1
	}
	return 0
}

func startPeer(t *testing.T, role string, ln *Listener, transport Transport, env ...string) (*exec.Cmd, *Conn) {
	t.Helper()
	cmd := exec.CommandContext(testContext(t), "/proc/self/exe")
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0",
		roleVariable+"="+role, addressVariable+"="+ln.Addr().String(), "VERBENA_TRANSPORT="+string(transport))
	cmd.Env = append(cmd.Env, env...)
	cmd.Stderr = os.Stderr
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	c, err := ln.Accept(testContext(t))
	require.NoError(t, err)
	require.Equal(t, transport, c.Transport())
	return cmd, c
}

// exchange sends from many goroutines while it receives the same from the peer.
func exchange(ctx context.Context, c *Conn) error {
	const senders, each = 8, 60
	sizes := []int{stampSize, 64, 256, 257, 4096, 30_000, 64 << 10, 64<<10 + 1}
	sent := async(func() error {
		var results []<-chan error
		for sender := range senders {
			results = append(results, async(func() error {
				for number := range each {
					size := sizes[rand.N(len(sizes))]
					if number == each/2 {
						size = 600_000
					}
					b, err := c.Alloc(ctx, size)
					if err != nil {
						return err
					}
					stamp(b.Bytes(), sender, number)
					if err := c.Send(ctx, b); err != nil {
						return err
					}
				}
				return nil
			}))
		}
		var err error
		for _, result := range results {
			err = errors.Join(err, <-result)
		}
		return errors.Join(err, c.CloseWrite())
	})
	var next [senders]int
	for total := 0; ; total++ {
		m, err := c.Recv(ctx)
		if errors.Is(err, io.EOF) && total == senders*each {
			return errors.Join(<-sent, c.Close())
		} else if err != nil {
			return fmt.Errorf("after %d messages: %w", total, err)
		}
		sender, number, err := readStamp(m.Bytes())
		m.Release()
		if err != nil || number != next[sender] {
			return errors.Join(err, fmt.Errorf("message %d of sender %d came when %d was due", number, sender, next[sender]))
		}
		next[sender]++
	}
}

func TestTwoProcessesExchangeFromManyGoroutines(t *testing.T) {
	eachSingleLink(t, func(t *testing.T, config Config) {
		for _, spin := range []string{"", "0"} {
			t.Run("spin="+spin, func(t *testing.T) {
				t.Setenv("VERBENA_SPIN", spin)
				peer, c := startPeer(t, "exchange", listen(t, open(t, config)), config.Transport)
				require.NoError(t, exchange(testContext(t), c))
				require.NoError(t, peer.Wait())
			})
		}
	})
}

const parting = 50

// partingSize adds up to less than a window, so that nobody has to receive meanwhile.
func partingSize(i int) int {
	if i == parting-1 {
		return 150_000
	}
	return i * 40
}

func TestAcceptedMessagesArriveThoughTheSenderExits(t *testing.T) {
	eachSingleLink(t, func(t *testing.T, config Config) {
		peer, c := startPeer(t, "leave", listen(t, open(t, config)), config.Transport)
		require.NoError(t, peer.Wait())
		<-c.Done()
		for i := range parting {
			expect(t, c, i, partingSize(i))
		}
		_, err := c.Recv(t.Context())
		require.Equal(t, io.EOF, err)
		require.Equal(t, io.EOF, c.Err())
		require.ErrorIs(t, c.SendBytes(t.Context(), nil), syscall.EPIPE)
		require.NoError(t, c.Close())
	})
}

func holdIdle(ctx context.Context, ep *Endpoint, first *Conn) error {
	n, _ := strconv.Atoi(os.Getenv(idleVariable))
	m, err := first.Recv(ctx) // the signal to start
	if err != nil {
		return err
	}
	m.Release()
	var dials []<-chan error
	for range n {
		dials = append(dials, async(func() error {
			_, err := ep.Dial(ctx, os.Getenv(addressVariable))
			return err
		}))
		if len(dials) == 500 {
			err, dials = errors.Join(err, <-dials[0]), dials[1:]
		}
	}
	for _, dial := range dials {
		err = errors.Join(err, <-dial)
	}
	if err == nil {
		<-first.Done()
	}
	return errors.Join(err, ep.Close())
}

func TestKilledPeerIsAnErrorAndNotAnEnd(t *testing.T) {
	eachSingleLink(t, func(t *testing.T, config Config) {
		peer, c := startPeer(t, "idle", listen(t, open(t, config)), config.Transport)
		require.NoError(t, peer.Process.Kill())
		_, err := c.Recv(testContext(t))
		require.ErrorIs(t, err, syscall.ECONNRESET)
		require.ErrorIs(t, c.SendBytes(t.Context(), nil), syscall.ECONNRESET)
		require.ErrorIs(t, c.Close(), syscall.ECONNRESET)
		require.ErrorIs(t, c.Err(), syscall.ECONNRESET)
	})
}

func TestKilledPeerIsAResetThoughItsSocketIsSlowToClose(t *testing.T) {
	checkResources(t)
	ln := listen(t, open(t, Config{}))
	upstream, err := net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	proxy := fakeServer(t, func(conn net.Conn) { // it does not pass the peer's hang-up on
		answered := async(func() error { relay(conn, upstream); return nil })
		relay(upstream, conn)
		<-answered
	})
	defer upstream.Close()
	peer, c := startPeer(t, "idle", ln, SHM, addressVariable+"="+proxy)
	require.NoError(t, peer.Process.Kill())
	require.Error(t, peer.Wait())
	require.ErrorIs(t, c.Flush(testContext(t)), syscall.ECONNRESET)
}

func countFDs(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

func TestIdleConnectionsCostOneDescriptorAndNoGoroutine(t *testing.T) {
	n := 300
	if longRun {
		n = 10_000
	}
	eachSingleLink(t, func(t *testing.T, config Config) {
		config.MaxHandshakes = 4 // far fewer than dial at once
		ep := open(t, config)
		ln := listen(t, ep)
		peer, first := startPeer(t, "idle", ln, config.Transport, idleVariable+"="+strconv.Itoa(n))
		fds, goroutines := countFDs(t), runtime.NumGoroutine()
		send(t, first, 0, 0)
		for range n {
			_, err := ln.Accept(testContext(t))
			require.NoError(t, err)
		}
		require.NoError(t, ln.Close()) // joins the handshakes
		require.LessOrEqual(t, countFDs(t), fds+n)
		require.Less(t, runtime.NumGoroutine(), goroutines+n/20)
		require.Equal(t, n+1, ep.Stats().Conns[config.Transport])
		require.NoError(t, first.Close())
		require.NoError(t, peer.Wait())
	})
}

// deviceMappings lists the mappings of shared memory and of devices.
func deviceMappings(t *testing.T) (found []string) {
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "memfd:") || strings.Contains(line, "infiniband") {
			found = append(found, line)
		}
	}
	return found
}

func kernelResources(t *testing.T, kind ...string) string {
	out, err := exec.Command("rdma", append([]string{"resource", "show"}, kind...)...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return string(out)
}

func TestCloseLeavesNothing(t *testing.T) {
	eachSingleLink(t, func(t *testing.T, config Config) {
		fds, mappings := countFDs(t), deviceMappings(t)
		var idle string
		if realRDMA {
			idle = kernelResources(t)
		}
		a, b := open(t, config), open(t, config)
		client, server := connect(t, a, listen(t, b))
		for i, size := range []int{10, 5000, 100_000} {
			send(t, client, i, size)
			send(t, server, i, size) // never received
			expect(t, server, i, size)
		}
		send(t, client, 9, 5000)
		held, err := server.Recv(testContext(t))
		require.NoError(t, err)
		_, err = server.Grant(t.Context(), held, AllowRead)
		require.NoError(t, err)
		if realRDMA {
			require.NotEqual(t, idle, kernelResources(t))
			shared := 0
			for _, ep := range []*Endpoint{a, b} {
				if !ep.settings.disabled.srq {
					shared++
				}
			}
			require.Equal(t, shared, strings.Count(kernelResources(t, "srq"), "srqn "), "shared receive queues")
		}

		require.NoError(t, a.Close())
		require.NoError(t, b.Close())
		require.Zero(t, a.Stats().MappedBytes)
		require.NotZero(t, b.Stats().MappedBytes)
		requirePattern(t, held.Bytes(), 9, 5000)
		held.Release()
		require.Zero(t, b.Stats().MappedBytes)

		goleak.VerifyNone(t)
		require.Equal(t, fds, countFDs(t))
		require.Equal(t, mappings, deviceMappings(t))
		if realRDMA {
			require.Equal(t, idle, kernelResources(t))
		}
	})
}
