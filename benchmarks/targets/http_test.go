//go:build linux

package main

import (
	"bytes"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// callHTTP has one caller make that many calls to a server on loopback.
func callHTTP(t *testing.T, server *httptest.Server, work httpWork, count int) error {
	call, hangUp, err := httpOn(plainTCP, work).dial(t.Context(), server.Listener.Addr().String())
	require.NoError(t, err)
	_, err = callFor(t.Context(), call, 1, time.Hour, count)
	require.NoError(t, hangUp())
	return err
}

func TestAWrongHTTPReplyFailsTheMeasurement(t *testing.T) {
	spoilt := bytes.Clone(content(0, mib))
	spoilt[mib/2]++
	for _, c := range []struct {
		work   httpWork
		status int
		reply  []byte
		want   string
	}{
		{httpEcho, http.StatusOK, make([]byte, callSize), "call 1 got the reply"},
		{httpEcho, http.StatusOK, make([]byte, callSize-1), "of 63 bytes"},
		{httpEcho, http.StatusNotFound, make([]byte, callSize), "404"},
		{httpBody, http.StatusOK, spoilt, "the download is wrong"},
		{httpBody, http.StatusOK, content(4096, mib), "from offset 0"},
		{httpFile, http.StatusOK, content(0, mib), "got 1048576 bytes"},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(c.status)
			_, _ = w.Write(c.reply)
		}))
		err := callHTTP(t, server, c.work, 2)
		server.Close()
		require.ErrorContains(t, err, c.want)
	}
}

func TestEachReconnectingCallMakesOneConnection(t *testing.T) {
	var conns atomic.Int64
	server := httptest.NewUnstartedServer(httpHandler(""))
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			conns.Add(1)
		}
	}
	server.Start()
	defer server.Close()
	require.NoError(t, callHTTP(t, server, httpReconnect, 5))
	require.EqualValues(t, 5, conns.Load())
}
