//go:build linux

package faulttest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/noise"
)

// hold returns a buffer that is released with the test.
func hold(t tester, c *channel.Conn, seed, n int) buffer.Buffer {
	t.Helper()
	b, err := c.Alloc(t.Context(), n)
	require.NoError(t, err)
	t.Cleanup(b.Release)
	noise.Fill(b.Bytes(), seed)
	return b
}

func send(ctx context.Context, c *channel.Conn, seed, n int) error {
	b, err := c.Alloc(ctx, n)
	if err != nil {
		return err
	}
	noise.Fill(b.Bytes(), seed)
	return c.Send(ctx, b)
}

var errWrongBytes = errors.New("wrong bytes")

func receive(ctx context.Context, c *channel.Conn, seed, n int) error {
	m, err := c.Recv(ctx)
	if err != nil {
		return err
	}
	defer m.Release()
	if m.Len() != n || !noise.Matches(m.Bytes(), seed) {
		return fmt.Errorf("%w: %d of them, where message %d of %d was due", errWrongBytes, m.Len(), seed, n)
	}
	return nil
}

// everyPath has a size for each way that a message can travel with the default window.
var everyPath = []int{0, 1, 256, 257, 4096, 64 << 10, 64<<10 + 1, 300_000}

// A series is count messages, whose sizes go round a list.
type series struct {
	count int
	sizes []int
}

func once(sizes ...int) series    { return series{len(sizes), sizes} }
func endless(sizes ...int) series { return series{math.MaxInt, sizes} }

func (s series) send(ctx context.Context, c *channel.Conn) error    { return s.each(ctx, c, send) }
func (s series) receive(ctx context.Context, c *channel.Conn) error { return s.each(ctx, c, receive) }

func (s series) each(ctx context.Context, c *channel.Conn, step func(context.Context, *channel.Conn, int, int) error) error {
	for i := range s.count {
		if err := step(ctx, c, i, s.sizes[i%len(s.sizes)]); err != nil {
			return fmt.Errorf("message %d: %w", i, err)
		}
	}
	return nil
}

// start runs the series both ways at once, and gives the result of each of the four loops.
func (s series) start(ctx context.Context, a, b *channel.Conn) (results []<-chan error) {
	for _, c := range []*channel.Conn{a, b} {
		results = append(results, async(func() error { return s.send(ctx, c) }), async(func() error { return s.receive(ctx, c) }))
	}
	return results
}

func (s series) exchange(t tester, a, b *channel.Conn) {
	t.Helper()
	var err error
	for _, result := range s.start(bounded(t), a, b) {
		err = errors.Join(err, <-result)
	}
	require.NoError(t, err)
}

// requireWorking passes a message of each kind each way.
func requireWorking(t tester, a, b *channel.Conn) {
	t.Helper()
	once(1, 5000, 70_000).exchange(t, a, b)
}

// underTraffic keeps a connection busy both ways, and returns once it is. Calling broken waits for
// the traffic to fail, which must not look like a clean end.
func underTraffic(t tester, a, b *channel.Conn) (broken func()) {
	t.Helper()
	before := a.Stats().MessagesReceived
	results := endless(everyPath...).start(bounded(t), a, b)
	eventually(t, "traffic flows", func() bool { return a.Stats().MessagesReceived > before+uint64(len(everyPath)) })
	return func() {
		t.Helper()
		for _, result := range results {
			requireLoss(t, <-result)
		}
	}
}

func requireLoss(t tester, err error) {
	t.Helper()
	var failure *net.OpError
	require.ErrorAs(t, err, &failure)
	require.NotErrorIs(t, err, io.EOF)
}

// share grants n bytes of the owner's to its peer, which reads one of them. Without memory windows, the first
// operation needs a round trip to make its queue pair.
func share(t tester, owner, peer *channel.Conn, seed, n int) channel.Remote {
	t.Helper()
	grant, err := owner.Grant(bounded(t), hold(t, owner, seed, n), channel.AllowRead|channel.AllowWrite|channel.AllowAtomic)
	require.NoError(t, err)
	remote, err := peer.OpenGrant(bounded(t), grant.Token())
	require.NoError(t, err)
	local, err := peer.Alloc(bounded(t), 1)
	require.NoError(t, err)
	defer local.Release()
	read, err := peer.ReadRemote(bounded(t), local, remote.Slice(0, 1))
	require.NoError(t, err)
	_, err = read.Wait(bounded(t))
	require.NoError(t, err)
	return remote
}
