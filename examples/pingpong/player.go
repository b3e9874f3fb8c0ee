package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/qp"
)

// A player is one end. As in the stock tools, every receive names the same memory, and the server
// sends back from there.
type player struct {
	*options
	device   *device.Device
	rallies  map[uint32]*rally // by the number of the queue pair
	order    []*rally
	receiver interface {
		Recv(...buffer.Buffer) (cq.Future, error)
	}
	incoming, payload, outgoing buffer.Buffer
	inFlight                    cq.Set[bool] // whether each is a receive
	receives                    int          // posted, and not yet seen to complete
}

// A rally is a queue pair with its own exchange of messages.
type rally struct {
	*qp.QP
	to      []qp.Option // the destination of a datagram
	awaited int         // completions before the next send
}

func newPlayer(ctx context.Context, o *options) (*player, error) {
	dev, err := device.Open(&device.Config{Name: o.device})
	if err != nil {
		return nil, err
	}
	if reason := dev.Fallback(); reason != nil {
		fmt.Fprintln(os.Stderr, "pingpong: using the soft device, which reaches only this host:", reason)
	}
	p := &player{options: o, device: dev, rallies: map[uint32]*rally{}}
	err = p.makeQueues()
	if err == nil {
		err = p.makeBuffers(ctx)
	}
	if err == nil {
		err = p.postReceives(o.depth)
	}
	if err != nil {
		return nil, errors.Join(err, p.close())
	}
	return p, nil
}

func (p *player) makeQueues() error {
	queue, err := cq.New(p.device, &cq.Config{Entries: p.depth + p.pairs, Spin: -1, BusyPoll: !p.events})
	if err != nil {
		return err
	}
	config := &qp.Config{
		Type:   map[string]qp.Type{"rc": qp.RC, "uc": qp.UC, "ud": qp.UD, "srq": qp.RC}[p.kind],
		SendCQ: queue, SendDepth: 1, RecvDepth: p.depth, Classic: !p.newSend,
		Port: uint8(p.ibPort), MTU: p.mtu, ServiceLevel: uint8(p.level),
	}
	if config.GID, err = p.chosenGID(); err != nil {
		return err
	}
	if p.kind == "srq" {
		if config.SRQ, err = qp.NewSRQ(p.device, &qp.SRQConfig{CQ: queue, RecvDepth: p.depth}); err != nil {
			return err
		}
		p.receiver, config.RecvDepth = config.SRQ, 0
	}
	for range p.pairs {
		q, err := qp.New(p.device, config)
		switch {
		case err != nil:
			return err
		case p.newSend && !q.Extended():
			return fmt.Errorf("-N: device %s has no ibv_wr_* interface", p.device.Info().Name)
		case int64(p.size) > q.Limits().Message:
			return fmt.Errorf("-s is %d, above the limit of %d for %v on this port", p.size, q.Limits().Message, q.Type())
		case config.SRQ == nil:
			p.receiver = q
		}
		p.rallies[q.Num()] = &rally{QP: q, awaited: 1}
		p.order = append(p.order, p.rallies[q.Num()])
	}
	return nil
}

func (p *player) chosenGID() (*device.GIDEntry, error) {
	table, err := p.device.GIDs(uint8(p.ibPort))
	if err != nil || p.gidIndex < 0 {
		return nil, err
	}
	if i := slices.IndexFunc(table, func(e device.GIDEntry) bool { return e.Index == p.gidIndex }); i >= 0 {
		return &table[i], nil
	}
	return nil, fmt.Errorf("-g: port %d has no GID at index %d; its table is %v", p.ibPort, p.gidIndex, table)
}

func (p *player) makeBuffers(ctx context.Context) error {
	header := 0
	if p.kind == "ud" {
		header = qp.GRHSize
	}
	pool, err := buffer.NewPool(p.device, &buffer.PoolConfig{Limit: 4*p.size + 1<<20})
	if err != nil {
		return err
	}
	if p.incoming, err = pool.Alloc(ctx, header+p.size); err != nil {
		return err
	}
	p.payload = p.incoming.Slice(header, header+p.size)
	if p.host == "" {
		p.outgoing = p.payload.Retain()
	} else if p.outgoing, err = pool.Alloc(ctx, p.size); err != nil {
		return err
	}
	// What the stock server checks is that a client's pages start with 0.
	for i := range p.size {
		if p.outgoing.Bytes()[i] = 0x7b; p.host != "" {
			p.outgoing.Bytes()[i] = byte(i % os.Getpagesize() % 251)
		}
	}
	return nil
}

// postReceives posts receives until there are want of them.
func (p *player) postReceives(want int) error {
	for ; p.receives < want; p.receives++ {
		f, err := p.receiver.Recv(p.incoming)
		if err != nil {
			return err
		}
		p.inFlight.Add(f, true)
	}
	return nil
}

// play has each rally send again once its last message has gone and the answer has come.
func (p *player) play(ctx context.Context) error {
	var posted, sent, received int
	advance := func(r *rally) error {
		if r.awaited--; r.awaited > 0 || posted == p.iters {
			return nil
		}
		f, err := r.Send(p.outgoing, r.to...)
		if err == nil {
			p.inFlight.Add(f, false)
			posted, r.awaited = posted+1, 2
		}
		return err
	}
	for i := 0; i < len(p.order) && p.host != ""; i++ {
		if err := advance(p.order[i]); err != nil {
			return err
		}
	}
	for sent < p.iters || received < p.iters {
		isReceive, c, err := p.inFlight.Next(ctx)
		switch {
		case err != nil:
		case isReceive:
			received++
			p.receives--
			err = p.verify(c)
		default:
			sent++
		}
		// Each rally needs a receive for its answer. The others can wait until the message has left.
		if err == nil {
			err = p.postReceives(p.pairs)
		}
		if err == nil {
			err = advance(p.rallies[c.QP])
		}
		if err == nil {
			err = p.postReceives(p.depth)
		}
		if err != nil {
			return fmt.Errorf("after %d sends and %d receives: %w", sent, received, err)
		}
	}
	return nil
}

func (p *player) verify(c cq.Completion) error {
	got := p.payload.Bytes()
	switch {
	case !p.check:
		return nil
	case c.Length != p.incoming.Len():
		return fmt.Errorf("received %d bytes, and expected %d", c.Length, p.incoming.Len())
	case p.host == "":
		for page := 0; page*os.Getpagesize() < len(got); page++ {
			if got[page*os.Getpagesize()] != 0 {
				return fmt.Errorf("invalid data in page %d", page)
			}
		}
	case !bytes.Equal(got, p.outgoing.Bytes()):
		return errors.New("the echo differs from what was sent")
	case p.pairs == 1:
		clear(got) // so that the next echo has to write it again
	}
	return nil
}

func (p *player) close() error {
	for _, b := range []buffer.Buffer{p.incoming, p.payload, p.outgoing} {
		if !b.IsZero() {
			b.Release()
		}
	}
	return p.device.Close()
}
