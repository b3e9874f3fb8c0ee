package session

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/proto"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Remote gives and takes grants, and posts one-sided operations. The send lock guards it.
type Remote struct {
	session          *Session
	sender           *Sender
	access           transport.Remote // may be nil
	nonce, peerNonce [wire.NonceSize]byte

	grants    proto.Grants
	arrivals  completion.Cond // of the peer's grants
	transfers proto.Transfers
	can       transport.Abilities // from the first Open on

	bytesRead, bytesWritten uint64
}

func (r *Remote) init(s *Session) {
	r.session, r.sender, r.access, r.nonce = s, &s.Sender, s.parts.Remote, [wire.NonceSize]byte(s.config.Ours.Nonce)
	r.grants.Init(&s.peer)
	r.transfers.Init(&s.peer, &r.grants)
}

var errNoRemoteAccess = fmt.Errorf("the transport cannot reach memory: %w", errors.ErrUnsupported)

// pin drops the send lock for the system calls that a use of view needs. On a nil error the
// connection is still usable.
func (r *Remote) pin(view mem.View, use transport.Use) (transport.Pin, error) {
	r.session.background.tasks.Add(1)
	defer r.session.background.tasks.Done()
	r.sender.pushAndUnlock(transport.Now)
	pin, err := r.access.Pin(view, use)
	r.sender.mu.Lock()
	if err == nil && r.sender.closing.UseErr != nil {
		pin.Close()
		return nil, r.sender.closing.UseErr
	}
	return pin, err
}

// A Grant is memory that is open to the peer.
type Grant struct {
	remote  *Remote
	state   proto.Grant
	revoked completion.Cond
}

// Grant opens view to the peer. It takes a reference of its own.
func (r *Remote) Grant(ctx context.Context, view mem.View, rights proto.Rights) (*Grant, error) {
	if r.access == nil {
		return nil, errNoRemoteAccess
	}
	r.sender.mu.Lock()
	defer r.sender.pushAndUnlock(transport.Soon)
	if err := proto.CheckGrant(view, rights, r.access.Abilities()); err != nil {
		return nil, err
	}
	if err := r.sender.awaitRoom(ctx); err != nil {
		return nil, err
	}
	g := &Grant{remote: r}
	g.state.Signal = &g.revoked
	var pin transport.Pin
	for !r.grants.Full() {
		if r.grants.Give(&g.state, view, rights, pin) {
			return g, nil
		}
		var err error
		if pin, err = r.pin(view, rights.Use()); err != nil {
			return nil, err
		}
	}
	if pin != nil {
		pin.Close()
	}
	return nil, proto.ErrTooManyGrants
}

// Token names the grant to the peer.
func (g *Grant) Token() []byte { return proto.Token(g.remote.nonce, g.state.ID) }

// Revoke returns once the peer cannot reach the memory. It cuts off a peer that has not answered when ctx
// ends, or within Config.Linger, which is the only error.
func (g *Grant) Revoke(ctx context.Context) error {
	g.remote.sender.mu.Lock()
	g.remote.grants.Revoke(&g.state)
	return g.remote.session.awaitOrCutOff(ctx, &g.revoked, g.state.Revoked, "give up a grant")
}

// A Range is part of a grant of the peer's. A negative Size stands for one outside its grant.
type Range struct {
	Owner        *Remote
	Grant        uint32
	Offset, Size int
}

// Open returns the range that a token names, and waits for its grant if that has yet to arrive.
func (r *Remote) Open(ctx context.Context, token []byte) (Range, error) {
	out := r.sender
	out.mu.Lock()
	defer out.mu.Unlock()
	id, err := proto.ParseToken(r.peerNonce, token)
	for err == nil && out.closing.UseErr == nil && !r.grants.Arrived(id) {
		err = r.arrivals.Wait(ctx, out.queue.Load(), out.mu)
	}
	if err != nil {
		return Range{}, err
	}
	held, err := r.grants.Held(id)
	if err != nil {
		return Range{}, err
	}
	r.can = r.access.Abilities()
	return Range{Owner: r, Grant: id, Size: held.Size}, nil
}

// An Op is a one-sided operation that a user has asked for.
type Op struct {
	Op            driver.Op
	Local         mem.Buffer // unless it is atomic
	Remote        Range
	Operand, Swap uint64
}

// Post queues the n operations that op gives, and appends a future for each. It stops at the first that
// it must refuse.
func (r *Remote) Post(ctx context.Context, futures []cq.Future, n int, op func(i int) Op) ([]cq.Future, error) {
	r.sender.mu.Lock()
	defer r.sender.pushAndUnlock(transport.Soon) // a stale buffer panics
	for i := range n {
		next := op(i)
		future, err := r.post(ctx, &next)
		if err != nil {
			return futures, err
		}
		futures = append(futures, cq.Future(future))
	}
	return futures, nil
}

func (r *Remote) post(ctx context.Context, op *Op) (completion.Future, error) {
	if r.access == nil {
		return completion.Future{}, errNoRemoteAccess
	}
	if err := r.sender.awaitRoom(ctx); err != nil {
		return completion.Future{}, err
	}
	local, err := r.localView(op)
	if err != nil {
		return completion.Future{}, err
	}
	queued := transport.Operation{Op: op.Op, Local: local, Operand: op.Operand, Swap: op.Swap, Future: r.sender.queue.Load().NewFuture()}
	var pin transport.Pin
	for err == nil {
		// The target is looked up again after a pin, since a Revoke may have come meanwhile.
		var held *proto.HeldGrant
		if held, err = r.target(op, len(local.Data)); err != nil {
			break
		}
		queued.Addr, queued.Key, queued.Route = held.Addr+uint64(op.Remote.Offset), held.Key, held.Route
		if r.access.Post(queued, pin) {
			return queued.Future, nil
		}
		pin, err = r.pin(local, transport.Use{})
	}
	if pin != nil {
		pin.Close()
	}
	local.Block.Unref()
	queued.Future.Abandon(err)
	queued.Future.Discard()
	return completion.Future{}, err
}

// localView returns, with a reference, the local memory of an operation.
func (r *Remote) localView(op *Op) (mem.View, error) {
	if op.Op != driver.OpRead && op.Op != driver.OpWrite {
		block, err := r.sender.memory.Alloc(proto.AtomicSize)
		if err != nil {
			return mem.View{}, err
		}
		return mem.View{Block: block, Data: block.Bytes()}, nil
	}
	view := op.Local.Share("Post")
	check := mem.View.Check
	if op.Op == driver.OpRead {
		check = checkWritable
	}
	if err := check(view); err != nil {
		view.Block.Unref()
		return mem.View{}, err
	}
	return view, nil
}

func checkWritable(view mem.View) error {
	if view.Block.Chunk().Access()&driver.AccessLocalWrite == 0 {
		return errors.New("the buffer's memory was registered read-only")
	}
	return view.Check()
}

// target looks up the grant of an operation on n bytes, and checks that it allows them.
func (r *Remote) target(op *Op, n int) (*proto.HeldGrant, error) {
	to := &op.Remote
	if to.Owner != r {
		return nil, errors.New("the remote range was not opened on this connection")
	}
	held, err := r.grants.Held(to.Grant)
	if err == nil {
		err = held.Check(op.Op, n, to.Offset, to.Size, &r.can)
	}
	return held, err
}

// count notes an operation of the user's that has succeeded.
func (r *Remote) count(op *transport.Operation) {
	switch op.Op {
	case driver.OpRead:
		r.bytesRead += uint64(op.Size())
	case driver.OpWrite:
		r.bytesWritten += uint64(op.Size())
	default:
	}
}
