package handshake

import (
	"fmt"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// A dialer makes handshakes from one client, which has a history.
type dialer struct {
	t       *testing.T
	history History
	prepare func(client, server *side)
}

func (d *dialer) dial() (client *side, took time.Duration) {
	client, server := newSide("a", "10.0.0.1"), newSide("b", "10.0.0.2")
	for _, s := range []*side{client, server} {
		s.config.Features, s.candidates[0].MTU = wire.Features{wire.FeatureShortProbe}, 4096
	}
	client.config.History = &d.history
	d.prepare(client, server)
	began := time.Now()
	shake(d.t, client, server)
	if client.err == nil {
		require.Equal(d.t, client.result.Path.MTU(), server.result.Path.MTU())
	}
	return client, time.Since(began)
}

func blocked(client, _ *side) { client.faults = map[string]bool{"probe rdma a0-b0": true} }

func TestABlockedPathIsLeftAloneForLongerAndLonger(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &dialer{t: t, prepare: blocked}
		for _, rest := range []int{10, 20, 40, 80, 160, 320, 600, 600} {
			_, took := d.dial()
			require.Equal(t, probeTimeout, took)
			time.Sleep(time.Duration(rest)*time.Second - time.Nanosecond)
			client, took := d.dial()
			require.Zero(t, took)
			requireTransport(t, wire.TCP, client)
			require.ErrorIs(t, client.result.PassedOver[1].Err, syscall.ETIMEDOUT)
			require.ErrorContains(t, client.result.PassedOver[1].Err, "an earlier dial failed")
			time.Sleep(time.Nanosecond)
		}
		d.prepare = func(_, _ *side) {}
		client, _ := d.dial()
		requireTransport(t, wire.RDMA, client)
		require.Empty(t, d.history.records)
	})
}

func TestAPathIsTriedAgainAtOnceIfItIsTheOnlyOneOrFailedQuickly(t *testing.T) {
	for name, c := range map[string]struct{ first, second func(client, server *side) }{
		"only RDMA": {blocked, func(client, _ *side) { client.config.Only = wire.RDMA }},
		"a refusal": {func(_, server *side) { server.faults = map[string]bool{"prepare rdma b0-a0": true} }, func(_, _ *side) {}},
	} {
		synctest.Test(t, func(t *testing.T) {
			d := &dialer{t: t, prepare: c.first}
			client, _ := d.dial()
			requireTransport(t, wire.TCP, client)
			d.prepare = c.second
			client, _ = d.dial()
			require.Equal(t, wire.RDMA, client.result.Path.Transport, name)
		})
	}
}

func TestTheMTUStepsDownWhileOnlyFullPacketsAreLost(t *testing.T) {
	for _, only := range []wire.Transport{"", wire.RDMA} {
		for passes, want := range map[int]int{2048: 1024, 1024: 1024, 512: 512, 256: 0} {
			t.Run(fmt.Sprint(only, passes), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					d := &dialer{t: t, prepare: func(client, server *side) { client.config.Only, client.pathMTU, server.pathMTU = only, passes, passes }}
					client, _ := d.dial()
					switch {
					case want == 0 && only == wire.RDMA:
						require.ErrorIs(t, client.err, wire.ErrFullPacketsLost)
						return
					case want == 0:
						require.ErrorIs(t, client.result.PassedOver[1].Err, wire.ErrFullPacketsLost)
						return
					}
					require.Equal(t, want, client.result.Path.MTU())
					client, took := d.dial()
					require.Equal(t, want, client.result.Path.MTU())
					require.Zero(t, took, "the MTU is remembered")

					time.Sleep(longestRest)
					passes = 4096
					client, _ = d.dial()
					require.Equal(t, 4096, client.result.Path.MTU())
				})
			})
		}
	}
}

func TestAServerOnManyVLANsOffersTheOneThatItsClientIsOn(t *testing.T) {
	for _, version := range []wire.Version{wire.Version1, wire.Version2} {
		client, server := newSide("a", "10.0.33.1"), newSide("b")
		for vlan := range 40 {
			server.candidates = append(server.candidates, newSide("b", fmt.Sprintf("10.0.%d.2", vlan)).candidates...)
		}
		client.config.MaxVersion = version
		shake(t, client, server)
		requireTransport(t, wire.RDMA, client, server)
		require.Equal(t, "10.0.33.2", client.result.Path.Remote.GID.Addr().String())
	}
}
