//go:build linux

package selftest

import (
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/bench"
)

func TestTheServerRefusesABadOrder(t *testing.T) {
	installPerftest(t)
	o := between(t, card(nil), card(nil))
	r := connected(t, o)
	for want, spoil := range map[string]func(*order){
		"run one version":                  func(o *order) { o.Revision++ },
		`no check "perftest/ib_write_bw"`:  func(o *order) { o.Check = "perftest/ib_write_bw" },
		"a timeout of":                     func(o *order) { o.Timeout = MaxTimeout + 1 },
		"service level 16":                 func(o *order) { o.ServiceLevel = 16 },
		"iterations are outside the range": func(o *order) { o.Iterations = maxIterations + 1 },
		`opening "soft0 -a"`:               func(o *order) { o.Route.Server.Device = "soft0 -a" },
		"does not offer GID 9":             func(o *order) { o.Route.Server.GIDIndex = 9 },
		"invalid MTU":                      func(o *order) { o.Route.Client.MTU = 1 << 30 },
	} {
		bad := r.order(workloads[0].perftestName())
		bad.Iterations = minIterations
		spoil(&bad)
		_, err := together(r, bad, func(s *side) uint16 {
			swap(s.trial, true)
			swap(s.trial, s.Route.Client)
			return hear[uint16](s.trial)
		})
		require.ErrorContains(t, err, "on the server: ")
		require.ErrorContains(t, err, want)
	}
}

func TestTheServerHangsUpOnWhatItWouldHaveToKeep(t *testing.T) {
	o := between(t, card(nil), card(nil))
	conn, err := bench.Borrow(t.Context(), o.Server)
	require.NoError(t, err)
	defer conn.Close()
	_, err = conn.Write(bytes.Repeat([]byte("x"), maxLine))
	require.NoError(t, err)
	answer, err := io.ReadAll(conn)
	require.NoError(t, err)
	require.Contains(t, string(answer), "too long")
	connected(t, o)
}

func TestTheServerStopsTakingChecksWhileManyHang(t *testing.T) {
	s := &Server{Local: Local{Driver: card(nil)}}
	o := between(t, card(nil), card(nil))
	o.Server = serve(t, s.Extend(bench.Server{}))
	s.running.Add(maxHung - 1)
	r := connected(t, o)
	s.running.Add(1)
	require.ErrorContains(t, r.play(connectCheck, r.order(connectCheck.name)), "restart the listener")
}
