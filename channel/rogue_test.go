//go:build linux

package channel

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A rogueConn is a connection with the test between its session and its link. The test sees the
// frames that arrive, and can use the link as a peer that breaks the rules would.
type rogueConn struct {
	*Conn
	queuePair uint32 // if it has one
	parts     transport.Parts
	deaf      atomic.Bool // the session gets no frames

	// These are added to what its frames say about credit. The send lock guards them.
	extraCredit uint32
	extraWindow int

	mu      sync.Mutex
	frames  []wire.Frame // without the bytes of messages
	arrival completion.Cond
}

// connectRogue is connect for a client that is a rogueConn.
func connectRogue(t *testing.T, from *Endpoint, ln *Listener) (client *rogueConn, server *Conn) {
	t.Helper()
	ctx, address := testContext(t), ln.Addr().String()
	config, selectors, err := Dialer{Endpoint: from}.configure(address, false)
	require.NoError(t, err)
	require.NoError(t, from.registry.reserve())
	socket, err := from.connect(ctx, "tcp", address)
	require.NoError(t, err)
	from.settings.hooks.WrapHandler = func(parts transport.Parts, handler transport.Handler) transport.Handler {
		client = &rogueConn{parts: parts}
		return rogueHandler{handler, client}
	}
	result, err := handshake.Client(ctx, socket, config, from.newBackend(socket, selectors, false))
	from.settings.hooks.WrapHandler = nil
	require.NoError(t, err)
	if a, ok := result.Attempt.(queuePairAttempt); ok {
		client.queuePair = a.Attach().QP
	}
	established, err := from.establish(result)
	require.NoError(t, err)
	client.Conn = established.(*Conn)
	server, err = ln.Accept(ctx)
	require.NoError(t, err)
	return client, server
}

type rogueHandler struct {
	transport.Handler
	conn *rogueConn
}

func (h rogueHandler) Receive(frames []transport.Arrival) {
	c := h.conn
	deaf := c.deaf.Load()
	if !deaf {
		h.Handler.Receive(frames)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, f := range frames {
		if deaf && f.Block != nil {
			f.Block.Unref()
		}
		seen := wire.Frame{Trailer: f.Trailer, Control: f.Control}
		if f.Kind == wire.KindGrant {
			seen.Payload = slices.Clone(f.Payload)
		}
		c.frames = append(c.frames, seen)
	}
	c.arrival.Broadcast()
}

func (h rogueHandler) Stamp() (consumed uint32, window int) {
	consumed, window = h.Handler.Stamp()
	return consumed + h.conn.extraCredit, window + h.conn.extraWindow
}

// await returns the frames of a kind that have been handled, once there are at least n.
func (c *rogueConn) await(t *testing.T, kind wire.Kind, n int) []wire.Frame {
	t.Helper()
	ctx := testContext(t)
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		frames := slices.DeleteFunc(slices.Clone(c.frames), func(f wire.Frame) bool { return f.Kind != kind })
		if len(frames) >= n {
			return frames
		}
		require.NoError(t, c.arrival.Wait(ctx, c.parts.Queue, &c.mu))
	}
}

// sending calls queue under the send lock, and sends what it has queued.
func (c *rogueConn) sending(queue func()) {
	c.parts.SendLock.Lock()
	queue()
	poll := c.parts.Link.Push(transport.Now)
	c.parts.SendLock.Unlock()
	if poll {
		c.parts.Queue.Poll()
	}
}

// writeUnchecked writes to any address with any key, which leaves only the peer's device to refuse.
func (c *rogueConn) writeUnchecked(t *testing.T, local buffer.Buffer, addr uint64, key uint32, route wire.Route) cq.Future {
	t.Helper()
	op := transport.Operation{Op: driver.OpWrite, Local: mem.Buffer(local).Share("Write"), Addr: addr, Key: key, Route: route, Future: c.parts.Queue.NewFuture()}
	pin, err := c.parts.Remote.Pin(op.Local, transport.Use{})
	require.NoError(t, err)
	var posted bool
	c.sending(func() { posted = c.parts.Remote.Post(op, pin) })
	require.True(t, posted)
	return cq.Future(op.Future)
}
