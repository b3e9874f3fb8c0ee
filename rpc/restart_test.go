//go:build linux

//verbena:rdma /rdma

package rpc_test

import (
	"context"
	"errors"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/handovertest"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestNoCallIsLostWhileAListeningSocketPassesBetweenServers(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		home, callers := verbenatest.Open(t, m.config(channel.Config{})), verbenatest.Open(t, m.config(channel.Config{}))
		handovertest.Run(t, 30, func(socket net.Listener) (stop func()) {
			ln, err := home.ListenOn(socket)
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
		}, func(address string) error {
			client := rpc.NewClient(callers, address)
			_, err := call(t.Context(), client, "echo", "", 0)
			return errors.Join(err, client.Close())
		})
	})
}
