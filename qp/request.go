package qp

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

// A draft is the request that was last added to a batch, while it is filled in. Its methods report
// a refusal to the batch, and do nothing once there is one.
type draft struct {
	*Batch
	op      driver.Op // as the user knows it, also if it is emulated
	wr      *driver.SendWR
	request *verbs.Request
	length  int
}

func (b *Batch) checkOpen() {
	if b.qp == nil && b.srq == nil {
		panic("verbena: use of a Batch outside the function that it was passed to")
	}
}

// begin adds a request for the send queue, and applies the options that name no memory.
func (b *Batch) begin(op driver.Op, options []Option, allowed optionKind) draft {
	b.checkOpen()
	d := draft{Batch: b, op: op, wr: extend(&b.sendWRs), request: b.sends.add(op)}
	*d.wr = driver.SendWR{}
	d.wr.Op = op
	if b.srq != nil {
		d.request.Future = b.srq.recv.slots.CQ.Queue().NewFuture()
		d.check(fmt.Errorf("a shared receive queue takes only receives: %w", errors.ErrUnsupported))
		return d
	}
	kinds := kindsOf(options)
	if kinds&optUnsignaled == 0 {
		d.wr.Flags = driver.Signaled
		d.request.Future = b.qp.send.slots.CQ.Queue().NewFuture()
	}
	d.check(b.qp.checkOp(op))
	d.check(b.qp.checkOptions(op, kinds, allowed))
	for i := 0; i < len(options) && b.err == nil; i++ {
		d.apply(&options[i])
	}
	return d
}

func (d *draft) check(err error) { d.refuse(d.op, err) }

func (d *draft) future() cq.Future { return cq.Future(d.request.Future) }

func (p *pair) checkOp(op driver.Op) error {
	switch typ := p.config.Type; {
	case op == driver.OpSend:
	case typ == UD, typ == UC && op != driver.OpWrite && op != driver.OpBind && op != driver.OpLocalInvalidate:
		return fmt.Errorf("%v lacks this operation: %w", typ, errors.ErrUnsupported)
	case (op == driver.OpCompareSwap || op == driver.OpFetchAdd) && !p.device.Has(driver.CapAtomics):
		return fmt.Errorf("device %s has no atomics: %w", p.device.Attr().Name, errors.ErrUnsupported)
	}
	return nil
}

func (d *draft) apply(option *Option) {
	switch option.kind {
	case optFence:
		d.wr.Flags |= driver.Fence
	case optSolicited:
		d.wr.Flags |= driver.Solicited
	case optImm:
		d.wr.Op, d.wr.Imm = driver.OpWriteImm, option.value
		if d.op == driver.OpSend {
			d.wr.Op = driver.OpSendImm
		}
	case optInvalidate:
		d.wr.Op, d.wr.RKey = driver.OpSendInvalidate, option.value
	case optTo:
		d.check(option.handle.address(d))
	}
}

// gather makes local and the buffers of the options the request's memory. A small payload goes
// inline, which saves the device a trip to memory.
func (d *draft) gather(local buffer.Buffer, options []Option) {
	if d.err != nil {
		return
	}
	incoming := d.op == driver.OpRead
	if data := local.Bytes(); !incoming && len(data) <= d.qp.limits.Inline && kindsOf(options)&optAnd == 0 {
		d.copyInline(data)
		return
	}
	start := len(d.sges)
	d.check(d.hold(d.request, local, incoming))
	for i := range options {
		if options[i].kind == optAnd {
			d.check(d.hold(d.request, options[i].buffer, incoming))
		}
	}
	d.wr.SGEs = d.sges[start:]
	d.check(checkSGEs(len(d.wr.SGEs), "SendSGE", d.qp.limits.SendSGE))
	length := 0
	for _, sge := range d.wr.SGEs {
		length += int(sge.Length)
	}
	d.setLength(length)
}

func (d *draft) copyInline(data []byte) {
	if d.err != nil {
		return
	}
	switch limit := d.qp.limits.Inline; {
	case len(data) > limit:
		d.check(fmt.Errorf("%d bytes are above the Inline limit of %d", len(data), limit))
	case len(data) == 0:
	case d.qp.stagesInline:
		copy(d.scratch(len(data)), data)
	default:
		d.inline = append(d.inline, data...)
		d.wr.Data = d.inline[len(d.inline)-len(data):]
		d.wr.Flags |= driver.Inline
	}
	d.setLength(len(data))
}

func (d *draft) setLength(length int) {
	d.length, d.request.Length = length, uint32(length)
	if limit := d.qp.limits.Message; int64(length) > limit {
		name := "the port's limit"
		if d.qp.config.Type == UD {
			name = "the MTU"
		}
		d.check(fmt.Errorf("%d bytes are above %s of %d", length, name, limit))
	}
}

func checkSGEs(count int, field string, limit int) error {
	if count > limit {
		return fmt.Errorf("%d buffers are above the %s limit of %d", count, field, limit)
	}
	return nil
}

func (b *Batch) device() *verbs.Device {
	if b.srq != nil {
		return b.srq.device
	}
	return b.qp.device
}

// queueFor is where a request with this operation completes.
func (b *Batch) queueFor(op driver.Op) *completion.Queue {
	switch {
	case b.srq != nil:
		return b.srq.recv.slots.CQ.Queue()
	case op == driver.OpRecv:
		return b.qp.recvCQ().Queue()
	}
	return b.qp.send.slots.CQ.Queue()
}

// hold has request keep a buffer's memory, and appends its SGE.
func (b *Batch) hold(request *verbs.Request, local buffer.Buffer, incoming bool) error {
	view := mem.Buffer(local).Share("posting")
	request.Blocks = append(request.Blocks, view.Block)
	if incoming && view.Block.Chunk().Access()&driver.AccessLocalWrite == 0 {
		return errors.New("the buffer is registered as read-only")
	}
	view.Block.Chunk().PostedTo(b.queueFor(request.Op))
	return b.addSGE(view)
}

func (b *Batch) addSGE(view mem.View) error {
	if len(view.Data) == 0 {
		return nil // some devices take a length of 0 for 2 GiB
	}
	sge, err := view.SGE(b.device().Domain())
	if err == nil && uint64(sge.Length) != uint64(len(view.Data)) {
		err = fmt.Errorf("a buffer of %d bytes is above the limit of 4 GiB for one request", len(view.Data))
	}
	b.sges = append(b.sges, sge)
	return err
}

// scratch makes n bytes of the device's own the request's memory.
func (d *draft) scratch(n int) []byte {
	if d.err != nil {
		return nil
	}
	block, err := d.qp.device.Scratch().TryGet(n)
	if err != nil {
		d.check(err)
		return nil
	}
	d.request.Blocks = append(d.request.Blocks, block)
	d.check(d.addSGE(mem.View{Block: block, Data: block.Bytes()}))
	d.wr.SGEs = d.sges[len(d.sges)-1:]
	return block.Bytes()
}

// target aims the request at the start of remote, which must allow one of the uses and be as long
// as the request.
func (d *draft) target(remote buffer.Remote, uses buffer.Use) {
	d.wr.RemoteAddr, d.wr.RKey = remote.Addr(), remote.Key()
	switch err := remote.Err(); {
	case err != nil:
		d.check(err)
	case remote.Use()&uses == 0:
		d.check(fmt.Errorf("the remote memory is for %v, and this needs %v", remote.Use(), uses&-uses))
	case d.length > remote.Len():
		d.check(fmt.Errorf("%d bytes do not fit the remote range of %d bytes", d.length, remote.Len()))
	}
}

// targetWord is target for an operation on 8 aligned bytes.
func (d *draft) targetWord(remote buffer.Remote, use buffer.Use) {
	d.length, d.request.Length = wordSize, wordSize
	d.target(remote, use)
	if remote.Addr()%wordSize != 0 {
		d.check(fmt.Errorf("the remote address %#x is not a multiple of %d", remote.Addr(), wordSize))
	}
}

const wordSize = 8
