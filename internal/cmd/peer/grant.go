package main

import (
	"context"
	"encoding/binary"

	"github.com/verbena-rdma/verbena/channel"
)

// The granted memory starts with a counter, and the client overwrites a range further in.
const (
	grantSize          = 300_000
	writeFrom, writeTo = 1001, 201_001

	counterAtFirst, counterStep, counterAtLast = 40, 2, 7
)

func grantedContents(counter uint64) []byte {
	data := pattern(1, grantSize)
	binary.NativeEndian.PutUint64(data, counter)
	return data
}

func overwrite() []byte { return pattern(2, writeTo-writeFrom) }

func grantMemory(ctx context.Context, p *peer) {
	c := p.accept(ctx)
	memory := bufferOf(ctx, c, grantedContents(counterAtFirst))
	defer memory.Release()
	grant := must(c.Grant(ctx, memory, channel.AllowRead|channel.AllowWrite|channel.AllowAtomic))
	check(c.SendBytes(ctx, grant.Token()))
	await(ctx, c, "used")
	check(grant.Revoke())
	signal(ctx, c, "revoked")
	expectEOF(ctx, c)

	want := grantedContents(counterAtLast)
	copy(want[writeFrom:], overwrite())
	requireBytes("the granted memory", memory.Bytes(), want)
	check(c.Close())
}

func useGrant(ctx context.Context, p *peer) {
	c := p.dial(ctx)
	token := must(c.Recv(ctx))
	remote := must(c.OpenGrant(ctx, token.Bytes()))
	token.Release()
	require(remote.Len() == grantSize, "the grant has %d bytes, want %d", remote.Len(), grantSize)

	copied := bufferOf(ctx, c, make([]byte, grantSize))
	defer copied.Release()
	must(must(c.Read(ctx, copied, remote)).Wait(ctx)) //nolint:staticcheck // the first release has no other name
	requireBytes("a read", copied.Bytes(), grantedContents(counterAtFirst))

	source := bufferOf(ctx, c, overwrite())
	defer source.Release()
	must(must(c.Write(ctx, source, remote.Slice(writeFrom, writeTo))).Wait(ctx)) //nolint:staticcheck // the first release has no other name

	found := must(must(c.FetchAdd(ctx, remote, counterStep)).Wait(ctx)).Value
	require(found == counterAtFirst, "fetch-and-add found %d", found)
	found = must(must(c.CompareSwap(ctx, remote, counterAtFirst+counterStep, counterAtLast)).Wait(ctx)).Value
	require(found == counterAtFirst+counterStep, "compare-and-swap found %d", found)

	signal(ctx, c, "used")
	await(ctx, c, "revoked")
	_, err := c.Write(ctx, source, remote) //nolint:staticcheck // the first release has no other name
	requireError(err, channel.ErrRevoked)
	check(c.Close())
}
