//verbena:rdma
//verbena:rdma:asan Exchange|Reject|Cancel|Overlapping
//verbena:rdma:cgocheck Exchange|Reject
//verbena:rdma:core65 Exchange|Reject
//verbena:rdma:kernel61 Exchange|Reject|Disconnect

package cm_test

import (
	"context"
	"net/netip"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/track"
	"github.com/verbena-rdma/verbena/qp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A rig is a manager that must leave nothing behind, and a context that only a hang outlasts.
type rig struct {
	*require.Assertions
	*cm.Manager
	t   *testing.T
	ctx context.Context
}

func newRig(t *testing.T, config *cm.Config) *rig {
	if os.Getenv("VERBENA_TEST_RDMA") != "1" {
		t.Skip("needs VERBENA_TEST_RDMA=1")
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	stop := track.Watch()
	m, err := cm.Open(config)
	require.NoError(t, err)
	t.Cleanup(func() {
		cancel()
		require.NoError(t, m.Close())
		require.Empty(t, stop())
	})
	return &rig{require.New(t), m, t, ctx}
}

// ip is an address of the device. An IPv6 one is link-local only if there is no other.
func (r *rig) ip(version int) (ip netip.Addr) {
	dev := must(r.Device(must(device.List())[0]))
	for _, entry := range must(dev.GIDs(1)) {
		if next := entry.GID.Addr(); next.Is4() == (version == 4) && !ip.IsGlobalUnicast() {
			if ip = next; ip.IsLinkLocalUnicast() {
				ip = ip.WithZone(strconv.Itoa(entry.IfIndex))
			}
		}
	}
	r.True(ip.IsValid(), "the device needs an IPv%d address", version)
	return ip
}

func (r *rig) listen(version int) *cm.Listener {
	l, err := r.Listen(r.ctx, netip.AddrPortFrom(r.ip(version), 0).String())
	r.NoError(err)
	return l
}

// freePort is an address that nobody listens on.
func (r *rig) freePort(version int) netip.AddrPort {
	l := r.listen(version)
	r.NoError(l.Close())
	return l.Addr()
}

// An end is a connection with its queue pair.
type end struct {
	*cm.Conn
	rig *rig
	q   *qp.QP
}

func (r *rig) withQP(c *cm.Conn, err error) end {
	r.t.Helper()
	r.NoError(err)
	q, err := c.NewQP(nil)
	r.NoError(err)
	return end{c, r, q}
}

func (r *rig) resolve(addr netip.AddrPort) end { return r.withQP(r.Resolve(r.ctx, addr.String())) }

// request starts to connect, and returns both ends once the request has arrived.
func (r *rig) request(ctx context.Context, l *cm.Listener, data []byte) (client, server end, result <-chan error) {
	client = r.resolve(l.Addr())
	result = start(func() error { return client.Connect(ctx, data) })
	return client, r.withQP(l.Next(r.ctx)), result
}

func (r *rig) connect(l *cm.Listener) (client, server end) {
	client, server, result := r.request(r.ctx, l, nil)
	r.NoError(server.Accept(r.ctx, nil))
	r.NoError(<-result)
	return client, server
}

func start(do func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- do() }()
	return result
}

// recv posts a receive into memory, and returns a function that waits for it.
func (e end) recv(memory []byte) func() (cq.Completion, error) {
	local := must(must(buffer.Register(e.Device(), memory, buffer.Local)).Buffer(0, len(memory)))
	defer local.Release()
	f := must(e.q.Recv(local))
	return func() (cq.Completion, error) { return f.Wait(e.rig.ctx) }
}

func (e end) send(data []byte) error {
	f, err := e.q.SendInline(data)
	if err == nil {
		_, err = f.Wait(e.rig.ctx)
	}
	return err
}

func (e end) delivers(to end) {
	e.rig.t.Helper()
	memory := make([]byte, 4)
	received := to.recv(memory)
	e.rig.NoError(e.send([]byte("ping")))
	e.rig.Equal(4, must(received()).Length)
	e.rig.Equal("ping", string(memory))
}

func (e end) ends(cause error) {
	e.rig.t.Helper()
	select {
	case <-e.Done():
		e.rig.ErrorIs(e.Err(), cause)
	case <-e.rig.ctx.Done():
		e.rig.Fail("the connection did not end")
	}
}
