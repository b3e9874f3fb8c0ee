//go:build linux

package faulttest

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/noise"
)

// sharedFolder stands for a volume that every user can write to. Its path is short enough for a socket.
func sharedFolder(t *testing.T) string {
	folder, err := os.MkdirTemp("", "verbena") //nolint:usetesting // the test's own folder is long, and private
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(folder)) })
	require.NoError(t, os.Chmod(folder, os.ModeSticky|0o777))
	return folder
}

// container has a process run as our own user, in user, network, pid and mount namespaces of its own.
func container(t *testing.T) *syscall.SysProcAttr {
	attr := &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
	if os.Geteuid() != 0 {
		trial := exec.Command("unshare", "--map-root-user", "--net", "--mount", "true")
		if output, err := trial.CombinedOutput(); err != nil {
			t.Skipf("this system lets only root make namespaces: %v: %s", err, output)
		}
	}
	return attr
}

const otherUser = 1337

func asOtherUser(t *testing.T) *syscall.SysProcAttr {
	if os.Geteuid() != 0 {
		t.Skip("becoming another user needs root")
	}
	return &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: otherUser, Gid: otherUser}}
}

// A host listens on a Unix socket, which a guest can reach from any network namespace.
type host struct {
	*node
	folder string
}

func openHost(t *testing.T, folder string, config channel.Config) host {
	config.Devices = "absent0"
	n := open(t, &config, new(soft.Faults))
	path := filepath.Join(folder, "handshake")
	socket, err := net.Listen("unix", path)
	require.NoError(t, err)
	require.NoError(t, os.Chmod(path, 0o666))
	n.listener, err = n.ListenOn(socket)
	require.NoError(t, err)
	return host{n, folder}
}

// admit starts a guest that echoes, and returns the connection to it and what it says of their transport.
func (h host) admit(t *testing.T, attr *syscall.SysProcAttr, env ...string) (guest peer, c *channel.Conn, choice string) {
	guest = startPeer(t, attr, env, "guest", medium{}, h.address())
	choice = guest.line(t)
	c, err := h.listener.Accept(bounded(t))
	require.NoError(t, err)
	require.NoError(t, once(everyPath...).echoed(bounded(t), c))
	return guest, c, choice
}

func TestSharedMemoryCrossesNamespacesThroughAFolder(t *testing.T) {
	for name, c := range map[string]struct {
		host, guest bool // has the folder
		reason      string
	}{
		"both":       {true, true, ""},
		"host only":  {true, false, "VERBENA_SHM_DIR names no folder"},
		"guest only": {false, true, "has no socket in"},
	} {
		t.Run(name, func(t *testing.T) {
			checkLeaks(t)
			folder := sharedFolder(t)
			folderIf := map[bool]string{true: folder}
			h := openHost(t, folder, channel.Config{SHMDir: folderIf[c.host]})
			_, conn, choice := h.admit(t, container(t), "VERBENA_SHM_DIR="+folderIf[c.guest])
			if c.reason == "" {
				require.Equal(t, channel.SHM, conn.Transport(), choice)
				return
			}
			require.Equal(t, channel.TCP, conn.Transport())
			require.Contains(t, choice, c.reason)
			require.ErrorContains(t, whyNot(t, conn, channel.SHM), c.reason)
		})
	}
}

func TestSharedMemoryNeedsNoProc(t *testing.T) {
	checkLeaks(t)
	attr := container(t)
	attr.Cloneflags &^= unix.CLONE_NEWNET
	_, conn, choice := openHost(t, sharedFolder(t), channel.Config{}).admit(t, attr, hideProcVariable+"=1")
	require.Equal(t, channel.SHM, conn.Transport(), choice)
}

func TestUsersShareMemoryOnlyIfEachAllowsTheOther(t *testing.T) {
	for name, c := range map[string]struct{ host, guest, reason string }{
		"listed":     {"7, 1337", "root", ""},
		"any":        {"any", "ANY", ""},
		"host only":  {"any", "7", "with the id 0, which VERBENA_SHM_USERS does not allow"},
		"guest only": {"", "0", "with the id 1337, which VERBENA_SHM_USERS does not allow"},
	} {
		t.Run(name, func(t *testing.T) {
			checkLeaks(t)
			attr, folder := asOtherUser(t), sharedFolder(t)
			attr.Cloneflags = unix.CLONE_NEWNET | unix.CLONE_NEWPID
			h := openHost(t, folder, channel.Config{SHMDir: folder, SHMUsers: c.host})
			_, conn, choice := h.admit(t, attr, "VERBENA_SHM_DIR="+folder, "VERBENA_SHM_USERS="+c.guest)
			if c.reason == "" {
				require.Equal(t, channel.SHM, conn.Transport(), choice)
				return
			}
			require.Equal(t, channel.TCP, conn.Transport())
			require.Contains(t, choice, c.reason)
			require.ErrorContains(t, whyNot(t, conn, channel.SHM), c.reason)
		})
	}
}

// eachSharedRange visits the memory that a process shares with others, as that process has it mapped. It
// takes the first 16 MiB of each mapping, which is all that a few messages touch.
func eachSharedRange(t *testing.T, pid int, visit func(io.ReaderAt, io.WriterAt, int)) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	require.NoError(t, err)
	memory, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", pid), os.O_RDWR, 0)
	require.NoError(t, err)
	defer memory.Close()
	for line := range strings.Lines(string(maps)) {
		var start, end int64
		var rights string
		_, _ = fmt.Sscanf(line, "%x-%x %s", &start, &end, &rights) // only the kernel's own page is out of range
		if rights == "rw-s" {
			n := min(end-start, 16<<20)
			visit(io.NewSectionReader(memory, start, n), io.NewOffsetWriter(memory, start), int(n))
		}
	}
}

// A peer of our own user is the control: it is lent memory, so it can do both.
func TestAnotherUserSeesOnlyWhatWasSentToItAndChangesNothingAfterwards(t *testing.T) {
	const size = 60_000
	for name, attr := range map[string]*syscall.SysProcAttr{"another user": asOtherUser(t), "our own": nil} {
		t.Run(name, func(t *testing.T) {
			checkLeaks(t)
			h, ctx := openHost(t, sharedFolder(t), channel.Config{SHMUsers: "any"}), bounded(t)
			guest, conn, _ := h.admit(t, attr, "VERBENA_SHM_USERS=any")
			_, bystander, _ := h.admit(t, nil)
			require.Equal(t, channel.SHM, conn.Transport())

			sent, unsent, others := bytes.Repeat([]byte("sent to it"), size/10), []byte("never sent"), []byte("for others")
			copy(hold(t, conn, 0, size).Bytes(), unsent)
			for _, from := range []*channel.Conn{conn, bystander} {
				b, err := from.Alloc(ctx, size)
				require.NoError(t, err)
				copy(b.Bytes(), others)
				require.NoError(t, bystander.Send(ctx, b.Retain()))
				defer b.Release()
			}
			require.NoError(t, conn.SendBytes(ctx, sent))
			received, err := conn.Recv(ctx)
			require.NoError(t, err)
			defer received.Release()

			guest.freeze(t)
			var visible []byte
			eachSharedRange(t, guest.Process.Pid, func(r io.ReaderAt, w io.WriterAt, n int) {
				data := make([]byte, n)
				_, err := r.ReadAt(data, 0)
				require.NoError(t, err)
				visible = append(visible, data...)
				_, err = w.WriteAt(noise.Bytes(7, n), 0)
				require.NoError(t, err)
			})
			trusted := attr == nil
			require.True(t, bytes.Contains(visible, sent[:1000]))
			require.Equal(t, trusted, bytes.Contains(visible, unsent))
			require.Equal(t, trusted, bytes.Contains(visible, others))
			require.Equal(t, trusted, !bytes.Equal(sent, received.Bytes()))
			conn.Abort()
			require.NoError(t, bystander.Flush(ctx))
		})
	}
}

// setLoopback needs a network namespace of the test's own.
func setLoopback(t *testing.T, flags uint16) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	require.NoError(t, err)
	request.SetUint16(flags)
	require.NoError(t, unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request))
}

func TestABareStreamFindsASilentPeerAndSparesOneThatDoesNotRead(t *testing.T) {
	if os.Getenv(childVariable) == "" {
		runInOwnProcess(t, container(t))
		return
	}
	const timeout = 2 * time.Second
	setLoopback(t, unix.IFF_UP)
	from := nativeMedia[1].network(t, setup{Config: channel.Config{PeerTimeout: timeout}})
	to := nativeMedia[1].network(t, patient)
	idle, _ := connectStreams(t, from, to)
	busy, busyPeer := connectStreams(t, from, to)
	reading := async(func() error { _, err := idle.Read(make([]byte, 1)); return err })
	writing := async(func() (err error) {
		for piece := make([]byte, 64<<10); err == nil; {
			_, err = busy.Write(piece)
		}
		return err
	})
	time.Sleep(2 * timeout)
	require.Empty(t, reading)
	require.Empty(t, writing)

	_, err := io.CopyN(io.Discard, busyPeer, 32<<20)
	require.NoError(t, err)
	setLoopback(t, 0)
	require.ErrorIs(t, await(t, reading), syscall.ETIMEDOUT)
	require.ErrorIs(t, await(t, writing), syscall.ETIMEDOUT)
	require.EqualValues(t, 2, from.node.Stats().ConnsFailed)
}
