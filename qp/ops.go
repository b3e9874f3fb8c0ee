package qp

import (
	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
)

// Recv posts a receive, which the next message fills, buffer by buffer. The completion has its
// length; a longer message fails both ends. With no buffer it takes an empty message, or a write
// with an immediate.
//
// A datagram's payload starts at offset [GRHSize].
func (q *QP) Recv(local ...buffer.Buffer) (cq.Future, error) {
	b := newBatch(q, nil)
	defer b.end()
	return b.postOne(b.Recv(local...))
}

// Send sends local as one message. Local stays the caller's, unlike the buffer of a channel's Send.
// On RC the future resolves when the peer's device has it, and
// otherwise when it has left. A message within the Inline limit is copied during the call.
func (q *QP) Send(local buffer.Buffer, options ...Option) (cq.Future, error) {
	b := newBatch(q, nil)
	defer b.end()
	return b.postOne(b.Send(local, options...))
}

// SendInline sends up to the Inline limit of bytes from any memory, which is free again on return.
// The message may be empty.
func (q *QP) SendInline(data []byte, options ...Option) (cq.Future, error) {
	b := newBatch(q, nil)
	defer b.end()
	return b.postOne(b.SendInline(data, options...))
}

// Write copies local to the start of remote. The peer is not told, unless there is an immediate.
func (q *QP) Write(local buffer.Buffer, remote buffer.Remote, options ...Option) (cq.Future, error) {
	b := newBatch(q, nil)
	defer b.end()
	return b.postOne(b.Write(local, remote, options...))
}

// WriteInline is to Write as SendInline is to Send.
func (q *QP) WriteInline(data []byte, remote buffer.Remote, options ...Option) (cq.Future, error) {
	b := newBatch(q, nil)
	defer b.end()
	return b.postOne(b.WriteInline(data, remote, options...))
}

// Read fills local from the start of remote.
func (q *QP) Read(local buffer.Buffer, remote buffer.Remote, options ...Option) (cq.Future, error) {
	b := newBatch(q, nil)
	defer b.end()
	return b.postOne(b.Read(local, remote, options...))
}

// CompareSwap replaces the integer in the first 8 bytes of remote with swap, if it equals compare.
// The completion's Value is what was there. The address must be a multiple of 8.
//
// Atomics exclude other atomics on the same device, and not the peer's processor.
func (q *QP) CompareSwap(remote buffer.Remote, compare, swap uint64, options ...Option) (cq.Future, error) {
	b := newBatch(q, nil)
	defer b.end()
	return b.postOne(b.CompareSwap(remote, compare, swap, options...))
}

// FetchAdd adds delta to the integer in the first 8 bytes of remote, under the rules of
// [QP.CompareSwap]. The completion's Value is what was there.
func (q *QP) FetchAdd(remote buffer.Remote, delta uint64, options ...Option) (cq.Future, error) {
	b := newBatch(q, nil)
	defer b.end()
	return b.postOne(b.FetchAdd(remote, delta, options...))
}
