//go:build linux && !race

package channel

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

func TestSteadyTrafficAllocatesNothing(t *testing.T) {
	transports := testTransports()
	if family != nil {
		transports = []Transport{RDMA}
	}
	for _, transport := range transports {
		for _, spin := range []time.Duration{0, NoSpin} {
			t.Run(fmt.Sprint(transport, " spin ", spin), func(t *testing.T) {
				client, server := pair(t, Config{Transport: transport, Spin: spin})
				ctx := testContext(t)
				local, remote, _ := granted(t, client, server, AllowRead)
				echo := async(func() error { return echoAll(ctx, server) })
				for _, size := range []int{64, 4096, 64 << 10} {
					roundTrip := func() {
						b, err := client.Alloc(ctx, size)
						if err == nil {
							err = client.Send(ctx, b)
						}
						if err == nil {
							b, err = client.Recv(ctx)
						}
						if err != nil {
							t.Fatal(err)
						}
						b.Release()
					}
					if client.ep.settings.disabled.srq || server.ep.settings.disabled.srq || testenv.OwnReceives() {
						for range 300 { // a connection's own receives grow with its first messages
							roundTrip()
						}
					}
					require.Zero(t, testing.AllocsPerRun(200, roundTrip), "at %d bytes", size)
				}
				require.Zero(t, testing.AllocsPerRun(200, func() {
					f, err := client.ReadRemote(ctx, local, remote)
					if err == nil {
						_, err = f.Wait(ctx)
					}
					if err != nil {
						t.Fatal(err)
					}
				}))
				require.NoError(t, client.Close())
				require.NoError(t, <-echo)
			})
		}
	}
}
