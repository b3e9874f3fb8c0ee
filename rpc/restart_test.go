//go:build linux

//verbena:rdma /rdma

package rpc_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestNoCallIsLostWhileAListeningSocketPassesBetweenServers(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		socket, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IP{127, 0, 0, 1}})
		require.NoError(t, err)
		file, err := socket.File()
		require.NoError(t, errors.Join(err, socket.Close()))
		defer file.Close()
		home, callers := verbenatest.Open(t, m.config(channel.Config{})), verbenatest.Open(t, m.config(channel.Config{}))
		next := func() (stop func()) {
			inherited, err := net.FileListener(file)
			require.NoError(t, err)
			ln, err := home.ListenOn(inherited)
			require.NoError(t, err)
			server, err := rpc.NewServer(nil)
			require.NoError(t, err)
			server.Handle("echo", func(context.Context, *rpc.Request) (rpc.Message, error) { return rpc.Message{}, nil })
			served := make(chan error, 1)
			go func() { served <- server.Serve(ln) }()
			return func() {
				assert.NoError(t, server.Shutdown(t.Context()))
				assert.ErrorIs(t, <-served, rpc.ErrServerClosed)
			}
		}

		stop := next()
		defer func() { stop() }()
		var calling sync.WaitGroup
		defer calling.Wait()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var ended [8]chan struct{}
		for i := range ended {
			ended[i] = make(chan struct{}, 1)
			calling.Go(func() {
				for ctx.Err() == nil {
					client := rpc.NewClient(callers, socket.Addr().String())
					_, err := call(t.Context(), client, "echo", "", 0)
					assert.NoError(t, errors.Join(err, client.Close()))
					select {
					case ended[i] <- struct{}{}:
					default:
					}
				}
			})
		}
		for range 30 {
			for _, calls := range ended { // a client tries only so often, so each server lasts for a whole call of each
				for range 3 { // the first may be old news, and the second may have begun with the last server
					await(t, calls)
				}
			}
			stopOld := stop
			stop = next()
			stopOld()
		}
	})
}
