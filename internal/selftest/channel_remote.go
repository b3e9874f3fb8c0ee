package selftest

import (
	"bytes"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/cq"
)

// grantSize is within what the usual memlock limit lets an endpoint pin.
const grantSize = 512 << 10

// A sharing is a connection on which each end has granted the other its payload 0.
type sharing struct {
	*link
	conn           *channel.Conn
	granted, local buffer.Buffer // local starts as payload 1
	grant          *channel.Grant
	remote         channel.Remote
}

func (l *link) share() sharing {
	s := sharing{link: l, conn: l.connect()}
	l.note("granting %d bytes", grantSize)
	s.granted = l.payload(s.conn, 0, grantSize)
	l.cleanup(s.granted.Release)
	s.local = l.payload(s.conn, 1, grantSize)
	l.cleanup(s.local.Release)
	var err error
	s.grant, err = s.conn.SendGrant(l.ctx, s.granted, channel.AllowRead|channel.AllowWrite)
	l.must(err)
	s.remote, err = s.conn.RecvGrant(l.ctx)
	l.must(err)
	return s
}

// await takes the results of a call that posts an operation.
func (l *link) await(future cq.Future, err error) error {
	if err == nil {
		_, err = future.Wait(l.ctx)
	}
	return err
}

// settle returns when the other end has called it too, and its earlier writes are visible.
func (s sharing) settle() {
	s.send(s.conn, 2, 8)
	s.recv(s.conn, 2, 8)
}

func checkGrants(l *link) {
	s := l.share()
	l.note("writing to a grant")
	const offset = 4099
	part := s.local.Slice(0, grantSize/2)
	defer part.Release()
	l.must(l.await(s.conn.WriteRemote(l.ctx, part, s.remote.Slice(offset, grantSize))))
	s.settle()
	l.same(s.granted.Bytes()[offset:][:part.Len()], l.theirPayload(1, part.Len()))
	l.meet()

	l.note("reading from a grant")
	want := l.theirPayload(0, grantSize)
	copy(want[offset:], part.Bytes())
	l.must(l.await(s.conn.ReadRemote(l.ctx, s.local, s.remote)))
	l.same(s.local.Bytes(), want)
	s.settle()

	l.note("revoking a grant")
	l.must(s.grant.RevokeContext(l.ctx))
	s.settle()
	l.note("reading from a grant that was revoked")
	l.failsWith(l.await(s.conn.ReadRemote(l.ctx, s.local, s.remote)), channel.ErrRevoked)
	s.settle()
}

func checkBlocks(l *link) {
	const page, pages = 2048, grantSize / 2048
	s := l.share()
	// The blocks have odd lengths, and lie in another order at each end.
	var list channel.BlockList
	each := func(do func(local, remote, n int)) {
		for i := range pages {
			do(i*page, i*37%pages*page, page-i%5)
		}
	}
	each(list.Add)

	l.note("writing %d blocks", pages)
	want, theirs := bytes.Clone(s.granted.Bytes()), l.theirPayload(1, grantSize)
	each(func(local, remote, n int) { copy(want[remote:], theirs[local:][:n]) })
	s.settle()
	transfer, err := s.conn.WriteBlocks(l.ctx, s.local, s.remote, &list, nil)
	l.must(err)
	l.must(transfer.Finish(l.ctx))
	s.settle()
	l.same(s.granted.Bytes(), want)
	l.meet()

	l.note("reading %d blocks", pages)
	want = make([]byte, grantSize)
	each(func(local, _, n int) { copy(want[local:], s.local.Bytes()[local:][:n]) })
	clear(s.local.Bytes())
	transfer, err = s.conn.ReadBlocks(l.ctx, s.local, s.remote, &list, nil)
	l.must(err)
	l.must(transfer.Finish(l.ctx))
	l.same(s.local.Bytes(), want)
}
