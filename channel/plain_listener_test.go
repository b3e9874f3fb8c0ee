//go:build linux

package channel

import (
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAnotherProtocolSharesAListenersPortOnlyWhenAsked(t *testing.T) {
	checkResources(t)
	ep := open(t, Config{Transport: TCP})
	ln := listen(t, ep)
	const request = "GET / HTTP/1.0\r\n\r\n"
	dial := func() net.Conn {
		conn, err := net.Dial("tcp", ln.Addr().String())
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		_, err = io.WriteString(conn, request)
		require.NoError(t, err)
		require.NoError(t, conn.(*net.TCPConn).CloseWrite())
		return conn
	}
	connect(t, ep, ln)
	_, _ = io.Copy(io.Discard, dial()) // until it is refused

	ln = listen(t, ep)
	dial()
	plain, security := ln.Plain()
	require.Nil(t, security)
	client, server := connect(t, ep, ln)
	send(t, client, 1, 10)
	expect(t, server, 1, 10)
	conn, err := plain.Accept()
	require.NoError(t, err)
	defer conn.Close()
	got, err := io.ReadAll(conn)
	require.NoError(t, err)
	require.Equal(t, request, string(got))

	unaccepted := dial()
	require.NoError(t, plain.Close())
	_, _ = io.Copy(io.Discard, unaccepted) // until it is cut off
	_, err = plain.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
	_, err = ln.Accept(t.Context())
	require.ErrorIs(t, err, net.ErrClosed)
	require.EqualValues(t, 1, ep.Stats().HandshakesFailed)
}
