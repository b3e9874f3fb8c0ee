//go:build linux

package faulttest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/channel"
)

const (
	// echoVariable makes the test binary an echo server at that address.
	echoVariable = "VERBENA_TEST_ECHO"
	// childVariable marks a test that runs in a process of its own.
	childVariable = "VERBENA_TEST_CHILD"

	// A message with one of these headers is an order to the echo server.
	orderKill     = "kill"
	orderPowerOff = "power off"
)

// runEchoServer prints its address, and serves until it is killed.
func runEchoServer(address string) error {
	ep, err := channel.Open(nil)
	if err != nil {
		return err
	}
	ln, err := ep.Listen(address)
	if err != nil {
		return err
	}
	fmt.Println(ln.Addr())
	for {
		c, err := ln.Accept(context.Background())
		if err != nil {
			return err
		}
		go echo(c)
	}
}

func echo(c *channel.Conn) {
	defer c.Close()
	for {
		m, err := c.Recv(context.Background())
		if err != nil {
			return
		}
		switch order := string(m.Header()); {
		case order == orderKill:
			_ = unix.Kill(os.Getpid(), unix.SIGKILL)
		case order == orderPowerOff && inGuest():
			_ = unix.Reboot(unix.LINUX_REBOOT_CMD_POWER_OFF)
		}
		if c.Send(context.Background(), m) != nil {
			return
		}
	}
}

func startEchoServer(t *testing.T, transport channel.Transport) (server *os.Process, address string) {
	cmd := exec.Command("/proc/self/exe")
	cmd.Env = append(os.Environ(), echoVariable+"=127.0.0.1:0", "VERBENA_TRANSPORT="+string(transport))
	cmd.Stderr = os.Stderr
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	_, err = fmt.Fscanln(output, &address)
	require.NoError(t, err)
	return cmd.Process, address
}

// echoed sends a series to an echo server, and checks what comes back.
func (s series) echoed(ctx context.Context, c *channel.Conn) error {
	sent := async(func() error { return s.send(ctx, c) })
	return errors.Join(s.receive(ctx, c), <-sent)
}

// interrupt calls fault in the middle of a transfer to an echo server, and returns how that ended.
func interrupt(t *testing.T, c *channel.Conn, fault func()) error {
	t.Helper()
	ctx := bounded(t)
	result := async(func() error { return endless(everyPath...).echoed(ctx, c) })
	eventually(t, "traffic flows", func() bool { return c.Stats().MessagesReceived > uint64(len(everyPath)) })
	fault()
	err := <-result
	requireLoss(t, err)
	require.NotErrorIs(t, err, errWrongBytes)
	require.NotErrorIs(t, err, context.DeadlineExceeded)
	return ending(t, c)
}

// inOwnProcess reports whether the test is in a process of its own. If not, it runs it in one.
func inOwnProcess(t *testing.T) bool {
	if os.Getenv(childVariable) != "" {
		return true
	}
	runInOwnProcess(t, nil)
	return false
}

func runInOwnProcess(t *testing.T, attr *syscall.SysProcAttr) {
	cmd := exec.CommandContext(bounded(t), "/proc/self/exe", "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.SysProcAttr = attr
	cmd.Env = append(os.Environ(), childVariable+"=1", "GORACE=atexit_sleep_ms=0")
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS: "+t.Name())
}
