package qp

import (
	"errors"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// Recv adds a [QP.Recv].
func (b *Batch) Recv(local ...buffer.Buffer) cq.Future {
	b.checkOpen()
	request := b.recvs.add(driver.OpRecv)
	request.Future = b.queueFor(driver.OpRecv).NewFuture()
	var limit int
	if b.srq != nil {
		limit = b.srq.maxSGE
	} else {
		limit = b.qp.limits.RecvSGE
		if b.qp.config.SRQ != nil {
			b.refuse(driver.OpRecv, errors.New("the queue pair has a shared receive queue; post to that"))
		}
	}
	start := len(b.sges)
	for _, part := range local {
		b.refuse(driver.OpRecv, b.hold(request, part, true))
	}
	b.refuse(driver.OpRecv, checkSGEs(len(b.sges)-start, "RecvSGE", limit))
	b.recvWRs = append(b.recvWRs, driver.RecvWR{SGEs: b.sges[start:]})
	return cq.Future(request.Future)
}

// Send adds a [QP.Send].
func (b *Batch) Send(local buffer.Buffer, options ...Option) cq.Future {
	d := b.begin(driver.OpSend, options, anySend|optAnd)
	d.gather(local, options)
	return d.future()
}

// SendInline adds a [QP.SendInline]. It copies data at once.
func (b *Batch) SendInline(data []byte, options ...Option) cq.Future {
	d := b.begin(driver.OpSend, options, anySend)
	d.copyInline(data)
	return d.future()
}

// Write adds a [QP.Write].
func (b *Batch) Write(local buffer.Buffer, remote buffer.Remote, options ...Option) cq.Future {
	d := b.begin(driver.OpWrite, options, anyWrite|optAnd)
	d.gather(local, options)
	d.target(remote, buffer.RemoteWrite)
	return d.future()
}

// WriteInline adds a [QP.WriteInline]. It copies data at once.
func (b *Batch) WriteInline(data []byte, remote buffer.Remote, options ...Option) cq.Future {
	d := b.begin(driver.OpWrite, options, anyWrite)
	d.copyInline(data)
	d.target(remote, buffer.RemoteWrite)
	return d.future()
}

// Read adds a [QP.Read].
func (b *Batch) Read(local buffer.Buffer, remote buffer.Remote, options ...Option) cq.Future {
	d := b.begin(driver.OpRead, options, anyRequest|optAnd)
	d.gather(local, options)
	d.target(remote, buffer.RemoteRead)
	return d.future()
}

// CompareSwap adds a [QP.CompareSwap].
func (b *Batch) CompareSwap(remote buffer.Remote, compare, swap uint64, options ...Option) cq.Future {
	d := b.begin(driver.OpCompareSwap, options, anyRequest)
	d.wr.Operand, d.wr.Swap = compare, swap
	d.targetWord(remote, buffer.RemoteAtomic)
	d.scratch(wordSize)
	return d.future()
}

// FetchAdd adds a [QP.FetchAdd].
func (b *Batch) FetchAdd(remote buffer.Remote, delta uint64, options ...Option) cq.Future {
	d := b.begin(driver.OpFetchAdd, options, anyRequest)
	d.wr.Operand = delta
	d.targetWord(remote, buffer.RemoteAtomic)
	d.scratch(wordSize)
	return d.future()
}
