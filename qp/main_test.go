//go:build linux

//verbena:rdma
//verbena:rdma:core65 Flush|AtomicWrite|Operations|Batch

package qp_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
	"github.com/verbena-rdma/verbena/qp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type host = verbstest.Host

var pattern = verbstest.Pattern

const anyUse = buffer.RemoteRead | buffer.RemoteWrite | buffer.RemoteAtomic | buffer.RemoteFlush

// eachPosting runs test on every device, with extended and with classic posting.
func eachPosting(t *testing.T, test func(t *testing.T, h *host, config *qp.Config)) {
	for name, classic := range map[string]bool{"extended": false, "classic": true} {
		t.Run(name, func(t *testing.T) {
			verbstest.Each(t, func(t *testing.T, h *host) {
				config := &qp.Config{Classic: classic}
				require.Equal(t, !classic && h.Device.Info().Capabilities.Has(device.ExtendedQP), h.QP(config).Extended())
				test(t, h, config)
			})
		})
	}
}

// everyPosting is eachPosting, and runs test on each family too.
func everyPosting(t *testing.T, test func(t *testing.T, h *host, config *qp.Config)) {
	eachPosting(t, test)
	verbstest.EachFamily(t, func(t *testing.T, h *host) { test(t, h, new(qp.Config)) })
}

// requireEcho shows that a connection works.
func requireEcho(h *host, from, to *qp.QP) {
	h.T.Helper()
	in := h.Empty(300)
	received := h.Posted(to.Recv(in))
	h.Do(from.Send(h.Buffer(pattern(300, 7))))
	require.Equal(h.T, 300, h.Wait(received).Length)
	require.Equal(h.T, pattern(300, 7), in.Bytes())
}

// alloc returns a buffer that the caller releases.
func alloc(h *host, n int) buffer.Buffer {
	h.T.Helper()
	b, err := h.Pool.Alloc(h.Ctx, n)
	require.NoError(h.T, err)
	return b
}
