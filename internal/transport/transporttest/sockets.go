package transporttest

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"
)

// SocketPair returns the two ends of a TCP connection on loopback, which the caller closes.
func SocketPair(t *testing.T) (dialled, accepted net.Conn) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	dialled, err = net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	accepted, err = ln.Accept()
	require.NoError(t, err)
	return dialled, accepted
}
