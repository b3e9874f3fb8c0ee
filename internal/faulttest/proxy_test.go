//go:build linux

package faulttest

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A throttle passes bytes on through a loopback proxy. It is given each piece from the client before that
// goes to the server, with the count of those before it.
type throttle func(passed, n int)

func atFullRate(int, int) {}

func limitRate(bytesPerSecond time.Duration) throttle {
	return func(_, n int) { time.Sleep(time.Duration(n) * time.Second / bytesPerSecond) }
}

// startProxy returns the address of a proxy to target, which lasts as long as the test.
func startProxy(t *testing.T, target string, wait throttle) string {
	return startImpatientProxy(t, target, time.Hour, wait)
}

// startImpatientProxy is startProxy for one that cuts a connection off when either side is silent for idleLimit.
func startImpatientProxy(t *testing.T, target string, idleLimit time.Duration, wait throttle) string {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	ctx := t.Context()
	var relays []<-chan error
	accepting := async(func() error {
		for {
			client, err := ln.Accept()
			if err != nil {
				return err
			}
			server, err := net.Dial("tcp", target)
			if err != nil {
				return errors.Join(err, client.Close())
			}
			context.AfterFunc(ctx, func() { _, _ = client.Close(), server.Close() })
			relays = append(relays,
				async(func() error { return relay(server, client, idleLimit, wait) }),
				async(func() error { return relay(client, server, idleLimit, atFullRate) }))
		}
	})
	t.Cleanup(func() {
		_, _ = ln.Close(), <-accepting
		for _, done := range relays {
			<-done
		}
	})
	return ln.Addr().String()
}

func relay(to, from net.Conn, idleLimit time.Duration, wait throttle) error {
	piece := make([]byte, 8<<10)
	for passed := 0; ; {
		_ = from.SetReadDeadline(time.Now().Add(idleLimit)) // Read reports a closed socket
		n, err := from.Read(piece)
		if errors.Is(err, io.EOF) {
			return to.(*net.TCPConn).CloseWrite()
		} else if err != nil {
			return errors.Join(err, to.Close())
		}
		wait(passed, n)
		if _, err := to.Write(piece[:n]); err != nil {
			return errors.Join(err, from.Close())
		}
		passed += n
	}
}
