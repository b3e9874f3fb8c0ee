//go:build linux

package faulttest

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/noise"
)

// peerVariable makes the test binary a peer, whose arguments are a role, a medium and an address.
const peerVariable = "VERBENA_TEST_PEER"

// goTCP is the control for streams: package net without Verbena.
var goTCP = medium{name: "go"}

// userMedia are the three transports as users have them, with the played NIC where there is no real one.
func userMedia() []medium {
	if realRDMA {
		return []medium{realCard}
	}
	return slices.Concat(nativeMedia, []medium{simulatedCard})
}

// streamMedia are those that a stream is promised to behave as TCP on, and TCP itself.
func streamMedia() []medium {
	if realRDMA {
		return userMedia()
	}
	return slices.Concat([]medium{goTCP}, userMedia())
}

// patient has every wait of the library's own outlast the test.
var patient = setup{Config: channel.Config{Linger: time.Hour, PeerTimeout: time.Hour}}

// A network makes streams as package net does.
type network struct {
	dial   func(ctx context.Context, network, address string) (net.Conn, error)
	listen func(net.Listener) (net.Listener, error)
	node   *node // nil for goTCP
}

var plainNetwork = network{dial: new(net.Dialer).DialContext, listen: func(l net.Listener) (net.Listener, error) { return l, nil }}

func (m medium) network(t *testing.T, s setup) network {
	if m == goTCP {
		return plainNetwork
	}
	n := m.open(t, s)
	return network{n.DialContext, n.ListenStreamOn, n}
}

func (n network) listenAt(t *testing.T, kind, address string) net.Listener {
	socket, err := net.Listen(kind, address)
	require.NoError(t, err)
	ln, err := n.listen(socket)
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	return ln
}

func (n network) dialTo(t *testing.T, kind, address string) net.Conn {
	c, err := n.dial(bounded(t), kind, address)
	require.NoError(t, err)
	t.Cleanup(func() { abort(c) })
	return c
}

func acceptStream(t *testing.T, ln net.Listener) net.Conn {
	c, err := ln.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { abort(c) })
	return c
}

func abort(c net.Conn) {
	if stream, ok := c.(*channel.Stream); ok {
		stream.Abort()
	}
	_ = c.Close() // the test may have done so
}

func connectStreams(t *testing.T, from, to network) (client, server net.Conn) {
	ln := to.listenAt(t, "tcp", "127.0.0.1:0")
	return from.dialTo(t, "tcp", ln.Addr().String()), acceptStream(t, ln)
}

// A peer is a second process.
type peer struct {
	*exec.Cmd
	output *bufio.Reader
}

func startPeer(t *testing.T, attr *syscall.SysProcAttr, env []string, role string, m medium, address string) peer {
	cmd := exec.Command("/proc/self/exe", role, m.name, address)
	cmd.Env, cmd.SysProcAttr, cmd.Stderr = slices.Concat(os.Environ(), env, []string{peerVariable + "=1", "GORACE=atexit_sleep_ms=0"}), attr, os.Stderr
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return peer{cmd, bufio.NewReader(output)}
}

func (p peer) line(t *testing.T) string {
	line, err := p.output.ReadString('\n')
	require.NoError(t, err)
	return line[:len(line)-1]
}

// freeze returns once every thread of the peer has stopped.
func (p peer) freeze(t *testing.T) {
	require.NoError(t, p.Process.Signal(syscall.SIGSTOP))
	require.NoError(t, unix.Waitid(unix.P_PID, p.Process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil))
}

// smallWrites is how many writes of smallWrite bytes the role "write" makes before it exits.
const smallWrites, smallWrite = 500, 20

// playPeer is the main function of a peer. It closes nothing.
func playPeer(role, mediumName, address string) error {
	if role == "guest" {
		return playGuest(address)
	}
	n := plainNetwork
	media := slices.Concat(localMedia, []medium{realCard})
	if i := slices.IndexFunc(media, func(m medium) bool { return m.name == mediumName }); i >= 0 {
		lastHost.Store(int32(os.Getpid()))
		config, _ := media[i].configure(patient)
		ep, err := channel.Open(config)
		if err != nil {
			return err
		}
		if role == "owner" {
			return playOwner(ep, address)
		}
		n = network{dial: ep.DialContext, listen: ep.ListenStreamOn}
	}
	if role == "http" {
		return serveHTTP(n, address)
	}
	c, err := n.dial(context.Background(), "tcp", address)
	for rest := noise.Bytes(1, smallWrites*smallWrite); err == nil && len(rest) > 0; rest = rest[smallWrite:] {
		_, err = c.Write(rest[:smallWrite])
	}
	if err == nil && role == "write and close" {
		err = c.Close()
	}
	return err
}

func serveHTTP(n network, address string) error {
	socket, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	ln, err := n.listen(socket)
	if err != nil {
		return err
	}
	fmt.Println(ln.Addr())
	return http.Serve(ln, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
}

// ownedSize is the length of the grant that the role "owner" sends.
const ownedSize = 1 << 20

// playOwner prints an address for messages and one for streams. It sends a grant on each connection for
// messages, and discards all that it receives.
func playOwner(ep *channel.Endpoint, address string) error {
	ctx := context.Background()
	ln, listenErr := ep.Listen(address)
	streams, streamErr := ep.ListenStream(address)
	owned, allocErr := ep.Alloc(ownedSize)
	if err := errors.Join(listenErr, streamErr, allocErr); err != nil {
		return err
	}
	fmt.Printf("%v\n%v\n", ln.Addr(), streams.Addr())
	go func() {
		for c, err := streams.Accept(); err == nil; c, err = streams.Accept() {
			go func() { _, _ = io.Copy(io.Discard, c) }()
		}
	}()
	for {
		c, err := ln.Accept(ctx)
		if err != nil {
			return err
		}
		go func() {
			defer c.Close()
			_, err := c.SendGrant(ctx, owned, channel.AllowRead|channel.AllowWrite|channel.AllowAtomic)
			for err == nil {
				var m buffer.Buffer
				if m, err = c.Recv(ctx); err == nil {
					m.Release()
				}
			}
		}()
	}
}

// hideProcVariable has a guest cover /proc before it starts. It needs a mount namespace of its own.
const hideProcVariable = "VERBENA_TEST_HIDE_PROC"

// playGuest dials a Unix socket with the settings of its environment. It prints its choice, and echoes.
func playGuest(path string) error {
	if hide, _ := strconv.ParseBool(os.Getenv(hideProcVariable)); hide {
		if err := errors.Join(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""), unix.Mount("none", "/proc", "tmpfs", 0, "")); err != nil {
			return err
		}
	}
	ep, err := channel.Open(&channel.Config{Devices: "absent0", NetDial: func(ctx context.Context, _, address string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", address)
	}})
	if err != nil {
		return err
	}
	c, err := ep.Dial(context.Background(), path)
	if err != nil {
		return err
	}
	fmt.Println(strconv.Quote(c.Choice().String()))
	echo(c)
	return nil
}
