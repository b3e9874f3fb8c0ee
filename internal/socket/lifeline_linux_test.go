package socket

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/reactor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func tcpPair(t *testing.T) (near, far *net.TCPConn) {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IP{127, 0, 0, 1}})
	require.NoError(t, err)
	defer ln.Close()
	near, err = net.DialTCP("tcp", nil, ln.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	far, err = ln.AcceptTCP()
	require.NoError(t, err)
	t.Cleanup(func() { _ = far.Close() })
	return near, far
}

func watchProxied(t *testing.T, conn net.Conn) (line *Lifeline, gone chan struct{}) {
	r, err := reactor.New()
	require.NoError(t, err)
	line, gone = new(Lifeline), make(chan struct{}, 1)
	t.Cleanup(func() { require.NoError(t, errors.Join(line.Close(), r.Close())) })
	require.NoError(t, line.Watch(Proxied{conn, time.Millisecond}, r, func() { gone <- struct{}{} }))
	return line, gone
}

func TestAProxiedLifelineBearsKeepAlivesButNoFlood(t *testing.T) {
	near, far := tcpPair(t)
	_, gone := watchProxied(t, near)
	for range 100 {
		_, err := io.CopyN(struct{ io.Writer }{far}, far, 1)
		require.NoError(t, err)
	}
	require.Empty(t, gone)
	_, err := far.Write(make([]byte, 64<<10))
	require.NoError(t, err)
	<-gone
}

func TestAProxiedLifelineThatTimesOutBlamesNobody(t *testing.T) {
	near, _ := tcpPair(t)
	require.NoError(t, near.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	_, err := near.Write(make([]byte, 32<<20)) // the far end never reads, so nothing more is acknowledged
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	raw, err := near.SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 100) }))
	require.NoError(t, err)

	line, gone := watchProxied(t, near)
	require.Eventually(t, func() bool {
		line.mu.Lock()
		defer line.mu.Unlock()
		return line.ended
	}, time.Minute, time.Millisecond)
	require.Empty(t, gone)
}
