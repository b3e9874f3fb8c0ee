//go:build linux

//verbena:rdma TestEveryBoundedCall

package faulttest

import (
	"context"
	"errors"
	"net"
	"os"
	"reflect"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/cq"
)

// bound is how long each call is given. Every other timeout is an hour, so a call that ignores it hangs.
const bound = 100 * time.Millisecond

// A caller is an endpoint with all that any one call needs, set up while the peer was well.
type caller struct {
	*channel.Conn
	node              *node
	stream            *channel.Stream
	address, streamAt string
	tokenToCome       []byte // of the grant that the peer would make next
	grant             *channel.Grant
	remote            channel.Remote
	local             buffer.Buffer
	region            *buffer.Region
	blocks            channel.BlockList
	futures           []cq.Future
}

func newCaller(t *testing.T, n *node, address, streamAt string) *caller {
	ctx := bounded(t)
	conn, err := n.Dial(ctx, address)
	require.NoError(t, err)
	stream, err := n.DialStream(ctx, streamAt)
	require.NoError(t, err)
	c := &caller{Conn: conn, node: n, stream: stream.(*channel.Stream), address: address, streamAt: streamAt, local: hold(t, conn, 0, ownedSize)}
	token, err := c.Recv(ctx)
	require.NoError(t, err)
	defer token.Release()
	c.remote, err = c.OpenGrant(ctx, token.Bytes())
	require.NoError(t, err)
	c.tokenToCome = slices.Clone(token.Bytes())
	c.tokenToCome[channel.TokenSize-4]++ // the low byte of its id
	c.grant, err = c.SendGrant(ctx, c.local, channel.AllowRead)
	require.NoError(t, err)
	c.region, err = n.Register(make([]byte, ownedSize))
	require.NoError(t, err)
	c.blocks.Add(0, 0, ownedSize)
	t.Cleanup(func() {
		c.Abort()
		for _, f := range c.futures {
			_, _ = f.Wait(context.Background()) // the end of the connection has resolved it
		}
		assert.NoError(t, c.region.Close())
	})
	return c
}

// repeat makes a call until it fails, which it has to once its context has ended.
func repeat(call func() error) (err error) {
	for err == nil {
		err = call()
	}
	return err
}

// keep leaves a future to the clean-up.
func (c *caller) keep(f cq.Future, err error) error {
	if err == nil {
		c.futures = append(c.futures, f)
	}
	return err
}

func (c *caller) whole() buffer.Buffer { return c.local.Slice(0, ownedSize) }
func (c *caller) short() buffer.Buffer { return c.local.Slice(0, 4000) }

// flood leaves both connections with as much unsent as they take.
func (c *caller) flood() {
	ctx, cancel := context.WithTimeout(context.Background(), bound)
	defer cancel()
	_ = repeat(func() error { return c.Send(ctx, c.short()) })
	_ = c.stream.SetWriteDeadline(time.Now().Add(bound))
	_ = repeat(func() error { _, err := c.stream.Write(c.local.Bytes()); return err })
}

// withRead makes a call that is about a read in flight, again and again.
func (c *caller) withRead(ctx context.Context, call func(cq.Future) error) error {
	return repeat(func() error {
		f, err := c.ReadRemote(ctx, c.local, c.remote)
		if err != nil {
			return err
		}
		return call(f)
	})
}

func (c *caller) withTransfer(ctx context.Context, call func(channel.Transfer) error) error {
	return repeat(func() error {
		transfer, err := c.ReadBlocks(ctx, c.local, c.remote, &c.blocks, []byte("done"))
		if err != nil {
			return err
		}
		return call(transfer)
	})
}

func errorOf[T any](_ T, err error) error { return err }

type boundedCall func(context.Context, *caller) error

// waitingCalls have no way to end but their context's, or a deadline that is set from it.
var waitingCalls = map[string]boundedCall{
	"Conn.Alloc": func(ctx context.Context, c *caller) error {
		return repeat(func() error {
			b, err := c.Alloc(ctx, ownedSize)
			if err == nil {
				b.Release()
			}
			return err
		})
	},
	"Conn.Send": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return c.Send(ctx, c.short()) })
	},
	"Conn.Send long": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return c.Send(ctx, c.whole()) })
	},
	"Conn.SendBytes": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return c.SendBytes(ctx, c.local.Bytes()) })
	},
	"Conn.SendMessage": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return c.SendMessage(ctx, []byte("header"), c.short(), c.whole()) })
	},
	"Conn.SendUnordered": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return c.SendUnordered(ctx, nil, c.whole()) })
	},
	"Conn.SendBatch": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return errorOf(c.SendBatch(ctx, []buffer.Buffer{c.short(), c.whole()})) })
	},
	"Conn.Recv":      func(ctx context.Context, c *caller) error { return errorOf(c.Recv(ctx)) },
	"Conn.RecvBatch": func(ctx context.Context, c *caller) error { return errorOf(c.RecvBatch(ctx, make([]buffer.Buffer, 2))) },
	"Conn.RecvInto":  func(ctx context.Context, c *caller) error { return errorOf(c.RecvInto(ctx, c.whole())) },
	"Conn.OpenGrant": func(ctx context.Context, c *caller) error { return errorOf(c.OpenGrant(ctx, c.tokenToCome)) },
	"Conn.RecvGrant": func(ctx context.Context, c *caller) error { return errorOf(c.RecvGrant(ctx)) },
	"Conn.ReadRemote": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return c.keep(c.ReadRemote(ctx, c.local, c.remote)) })
	},
	"Conn.WriteRemote": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return c.keep(c.WriteRemote(ctx, c.local, c.remote)) })
	},
	"Conn.FetchAdd": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return c.keep(c.FetchAdd(ctx, c.remote, 1)) })
	},
	"Conn.CompareSwap": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return c.keep(c.CompareSwap(ctx, c.remote, 1, 2)) })
	},
	"Conn.Post": func(ctx context.Context, c *caller) error {
		return repeat(func() (err error) {
			c.futures, err = c.Post(ctx, c.futures, channel.ReadOp(c.local, c.remote), channel.WriteOp(c.local, c.remote))
			return err
		})
	},
	"Conn.ReadBlocks": func(ctx context.Context, c *caller) error {
		return c.withTransfer(ctx, func(transfer channel.Transfer) error {
			return errors.Join(c.keep(transfer.Future, nil), transfer.Await(ctx))
		})
	},
	"Conn.WriteBlocks": func(ctx context.Context, c *caller) error {
		return repeat(func() error {
			transfer, err := c.WriteBlocks(ctx, c.local, c.remote, &c.blocks, nil)
			if c.keep(transfer.Future, err) != nil {
				return err
			}
			return transfer.Await(ctx)
		})
	},
	"Future.Await": func(ctx context.Context, c *caller) error {
		return c.withRead(ctx, func(f cq.Future) error { return errors.Join(c.keep(f, nil), f.Await(ctx)) })
	},
	"Future.Wait": func(ctx context.Context, c *caller) error {
		return c.withRead(ctx, func(f cq.Future) error {
			_, err := f.Wait(ctx)
			if errors.Is(err, context.DeadlineExceeded) {
				c.futures = append(c.futures, f)
			}
			return err
		})
	},
	"Set.Next": func(ctx context.Context, c *caller) error {
		var set cq.Set[int]
		err := c.withRead(ctx, func(f cq.Future) error {
			set.Add(f, 0)
			_, _, err := set.Next(ctx)
			return err
		})
		for c.Abort(); set.Len() > 0; {
			_, _, _ = set.Next(context.Background())
		}
		return err
	},
	"Region.Wait": func(ctx context.Context, c *caller) error {
		return repeat(func() error {
			b, err := c.region.Buffer(0, ownedSize)
			if err != nil {
				return err
			}
			err = c.keep(c.ReadRemote(ctx, b, c.remote))
			b.Release()
			return errors.Join(err, c.region.Wait(ctx, 0, ownedSize))
		})
	},
	"Listener.Accept": func(ctx context.Context, c *caller) error { return errorOf(c.node.listener.Accept(ctx)) },
	"Endpoint.Dial": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return errorOf(c.node.Dial(ctx, c.address)) })
	},
	"Endpoint.DialStream": func(ctx context.Context, c *caller) error {
		return repeat(func() error { return errorOf(c.node.DialStream(ctx, c.streamAt)) })
	},
	"Stream.SetReadDeadline": func(_ context.Context, c *caller) error {
		return errors.Join(c.stream.SetReadDeadline(time.Now().Add(bound)), errorOf(c.stream.Read(make([]byte, 1))))
	},
	"Stream.SetWriteDeadline": func(_ context.Context, c *caller) error {
		return errors.Join(c.stream.SetWriteDeadline(time.Now().Add(bound)), repeat(func() error { return errorOf(c.stream.Write(c.local.Bytes())) }))
	},
}

// endingCalls are made behind a flood. They may succeed without the peer, or with a slow one.
var endingCalls = map[string]boundedCall{
	"Conn.Flush": func(ctx context.Context, c *caller) error { return c.Flush(ctx) },
	"Conn.Grant": func(ctx context.Context, c *caller) error { return errorOf(c.Grant(ctx, c.local, channel.AllowRead)) },
	"Conn.SendGrant": func(ctx context.Context, c *caller) error {
		return errorOf(c.SendGrant(ctx, c.local, channel.AllowRead))
	},
	"Conn.CloseContext":   func(ctx context.Context, c *caller) error { return c.CloseContext(ctx) },
	"Stream.CloseContext": func(ctx context.Context, c *caller) error { return c.stream.CloseContext(ctx) },
	"Grant.RevokeContext": func(ctx context.Context, c *caller) error { return c.grant.RevokeContext(ctx) },
	"Endpoint.Shutdown":   func(ctx context.Context, c *caller) error { return c.node.Shutdown(ctx) },
	"Listener.Shutdown": func(ctx context.Context, c *caller) error {
		silent, err := net.Dial("tcp", c.node.address())
		if err != nil {
			return err
		}
		defer silent.Close()
		return c.node.listener.Shutdown(ctx)
	},
	"Transfer.Cancel": cancelTransfer,
	"Conn.Abort":      func(_ context.Context, c *caller) error { c.Abort(); return nil },
	"Conn.CloseWrite": func(_ context.Context, c *caller) error { return c.CloseWrite() },
	"Stream.Abort":    func(_ context.Context, c *caller) error { c.stream.Abort(); return nil },
}

func cancelTransfer(ctx context.Context, c *caller) error {
	transfer, err := c.ReadBlocks(ctx, c.local, c.remote, &c.blocks, nil)
	if c.keep(transfer.Future, err) != nil {
		return err
	}
	return transfer.Cancel(ctx)
}

// lingeringCalls are endingCalls that only Config.Linger bounds.
var lingeringCalls = map[string]boundedCall{
	"Conn.Close":                func(_ context.Context, c *caller) error { return c.Close() },
	"Stream.Close":              func(_ context.Context, c *caller) error { return c.stream.Close() },
	"Grant.Revoke":              func(_ context.Context, c *caller) error { return c.grant.Revoke() },
	"Endpoint.Close":            func(_ context.Context, c *caller) error { return c.node.Close() },
	"Transfer.Cancel by Linger": func(_ context.Context, c *caller) error { return cancelTransfer(context.Background(), c) },
	"Transfer.Finish": func(ctx context.Context, c *caller) error {
		return c.withTransfer(ctx, func(transfer channel.Transfer) error { return transfer.Finish(ctx) })
	},
}

// An ailment is something wrong with a peer or with the way to it.
type ailment struct {
	name   string
	media  []medium
	proxy  throttle // what a proxy before the peer does from then on, if there is one
	strike func(*testing.T, peer, []*node)
}

func ailments(ended <-chan struct{}) []ailment {
	frozen := ailment{name: "frozen", media: userMedia(), strike: func(t *testing.T, p peer, _ []*node) { p.freeze(t) }}
	slow := ailment{name: "slow process", media: userMedia(), strike: stutter}
	if realRDMA {
		return []ailment{frozen, slow}
	}
	cut := func(_ *testing.T, _ peer, nodes []*node) {
		for _, n := range nodes {
			n.faults.CutLink()
		}
	}
	return []ailment{
		frozen, slow,
		{name: "cut off", media: []medium{simulatedCard}, strike: cut},
		{name: "cut off", media: nativeMedia[1:], proxy: func(int, int) { <-ended }},
		{name: "slow link", media: nativeMedia[1:], proxy: limitRate(100 << 10)},
	}
}

// stutter lets a peer run for a millisecond in every fifty.
func stutter(t *testing.T, p peer, _ []*node) {
	p.freeze(t)
	stuttering := async(func() error {
		for t.Context().Err() == nil {
			time.Sleep(50 * time.Millisecond)
			_ = p.Process.Signal(syscall.SIGCONT) // the peer outlives this
			time.Sleep(time.Millisecond)
			_ = p.Process.Signal(syscall.SIGSTOP)
		}
		return nil
	})
	t.Cleanup(func() { <-stuttering })
}

func TestEveryBoundedCallReturnsWhateverThePeerDoes(t *testing.T) {
	for i := range ailments(nil) {
		t.Run(ailments(nil)[i].name, func(t *testing.T) {
			each(t, ailments(nil)[i].media, func(t *testing.T, m medium) { makeBoundedCalls(t, m, ailments(t.Context().Done())[i]) })
		})
	}
}

func makeBoundedCalls(t *testing.T, m medium, a ailment) {
	owner := startPeer(t, nil, nil, "owner", m, "127.0.0.1:0")
	address, streamAt := owner.line(t), owner.line(t)
	var struck atomic.Bool
	if a.proxy != nil {
		wait := func(passed, n int) {
			if struck.Load() {
				a.proxy(passed, n)
			}
		}
		address, streamAt = startProxy(t, address, wait), startProxy(t, streamAt, wait)
	}

	var nodes []*node
	runs := map[string]func() error{}
	prepare := func(calls map[string]boundedCall, linger time.Duration, flood bool) {
		for name, call := range calls {
			n := m.open(t, setup{Config: channel.Config{Linger: linger, PeerTimeout: time.Hour, HandshakeTimeout: time.Hour}})
			c := newCaller(t, n, address, streamAt)
			nodes, runs[name] = append(nodes, n), func() error {
				if flood {
					c.flood()
				}
				ctx, cancel := context.WithTimeout(context.Background(), bound)
				defer cancel()
				return call(ctx, c)
			}
		}
	}
	prepare(waitingCalls, time.Hour, false)
	prepare(endingCalls, time.Hour, true)
	prepare(lingeringCalls, bound, true)

	struck.Store(true)
	if a.strike != nil {
		a.strike(t, owner, nodes)
	}
	results := map[string]<-chan error{}
	for name, run := range runs {
		results[name] = async(run)
	}
	hung := bounded(t).Done()
	for name, result := range results {
		var err error
		select {
		case err = <-result:
		case <-hung:
			if len(result) == 0 {
				t.Errorf("%s hangs", name)
			}
			continue
		}
		timedOut := errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)
		assert.True(t, timedOut || err == nil && waitingCalls[name] == nil, "%s: %v", name, err)
	}
}

func TestEveryMethodWithAContextIsAmongTheBoundedCalls(t *testing.T) {
	covered := map[string]bool{
		"Conn.Read": true, "Conn.Write": true, "Endpoint.DialContext": true, // other names for calls above
		"Transfer.Await": true, "Transfer.Wait": true, // those of its Future
	}
	for _, calls := range []map[string]boundedCall{waitingCalls, endingCalls, lingeringCalls} {
		for name := range calls {
			covered[name] = true
		}
	}
	for _, pointer := range []reflect.Type{
		reflect.TypeFor[*channel.Conn](), reflect.TypeFor[*channel.Stream](), reflect.TypeFor[*channel.Endpoint](), reflect.TypeFor[*channel.Listener](),
		reflect.TypeFor[*channel.Grant](), reflect.TypeFor[*channel.Transfer](), reflect.TypeFor[*cq.Future](), reflect.TypeFor[*buffer.Region](),
	} {
		for method := range pointer.Methods() {
			if method.Type.NumIn() > 1 && method.Type.In(1) == reflect.TypeFor[context.Context]() {
				assert.Contains(t, covered, pointer.Elem().Name()+"."+method.Name)
			}
		}
	}
}
