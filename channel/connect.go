package channel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"net"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/socket"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	// A card's queue memory is pinned, and the soft device's is made on demand.
	rdmaSendDepth = 32
	softSendDepth = 128
	sendSGEs      = 8
	maxReads      = 16
	softInline    = 512

	// The transport retries 6 times, since Soft-RoCE reads 7 as for ever. It retries for ever, and
	// every 0.16 ms, while the receiver has no slot.
	retries     = 6
	rnrRetries  = 7
	minRNRTimer = 8
)

// inlineSizes are tried in turn, since no attribute gives a card's limit.
var inlineSizes = [...]int{128, 96, 48, 0}

func lacksPinnedMemory(err error) bool {
	return errors.Is(err, mem.ErrExhausted) || errors.Is(err, syscall.ENOMEM)
}

func (c *Conn) createQueuePair(p path) error {
	card := c.card
	if err := card.equip(); err != nil {
		return err
	}
	if err := c.findSource(p); err != nil {
		return err
	}
	caps := driver.QPCaps{SendDepth: softSendDepth, SendSGE: min(sendSGEs, card.attr.MaxSGE), Inline: softInline}
	if p.transport == RDMA {
		caps.SendDepth = rdmaSendDepth
	}
	caps.SendDepth = min(caps.SendDepth, card.attr.MaxQPDepth)
	for step := int(card.inline.Load()); ; step++ {
		if p.transport == RDMA || step > 0 {
			caps.Inline = inlineSizes[step]
		}
		qp, err := card.domain.PD().CreateQP(driver.QPConfig{
			Type: driver.RC, SendCQ: card.queue.CQ(), RecvCQ: card.queue.CQ(), SRQ: card.receivers.srq, Caps: caps,
		})
		if err == nil {
			card.inline.Store(int32(step))
			c.qp, c.qpNum = qp, qp.Num()
			c.sendq = sendQueue{depth: uint32(caps.SendDepth), inline: qp.Caps().Inline, maxSGE: caps.SendSGE}
			return nil
		}
		if !errors.Is(err, syscall.EINVAL) || caps.Inline == 0 {
			return fmt.Errorf("create queue pair: %w", err)
		}
	}
}

func (c *Conn) findSource(p path) error {
	if p.transport == RDMA {
		c.source = sourceAddress{p.local.Port, p.local.LID, p.local.GIDIndex, p.local.GID}
		c.choice.Device, c.choice.Port, c.choice.GID = p.local.Device, int(p.local.Port), p.local.GID.Addr().String()
		c.choice.LinkLayer, c.choice.MTU = p.local.LinkLayer.String(), min(p.local.MTU, p.remote.MTU)
		return nil
	}
	port, err := c.card.device.Port(1)
	if err != nil {
		return err
	}
	table, err := c.card.device.GIDs(1)
	if err == nil && (len(table) == 0 || port.State != driver.PortActive) {
		err = fmt.Errorf("device %s has its port %v, with %d GIDs: %w", c.card.name, port.State, len(table), syscall.ENETDOWN)
	}
	if err == nil {
		c.source, c.mtu = sourceAddress{1, port.LID, table[0].Index, table[0].GID}, port.MTU
	}
	return err
}

// connect takes the queue pair to RTS, after which frames may arrive.
func (c *Conn) connect(p path, ours, theirs *wire.Attach) error {
	settings := c.ep.settings
	reads := uint8(min(ours.Reads, theirs.Reads))
	attr := driver.QPAttr{
		Port: c.source.port, MTU: cmp.Or(c.choice.MTU, c.mtu), DestQP: theirs.QP, SendPSN: ours.PSN, RecvPSN: theirs.PSN,
		MaxReadsIn: reads, MaxReadsOut: reads,
		Timeout: ackTimeout(settings.PeerTimeout), Retries: retries, RNRRetries: rnrRetries, MinRNRTimer: minRNRTimer,
		Access: driver.AccessRemoteRead | driver.AccessRemoteWrite,
		Path:   driver.Address{Port: 1, Global: true, GID: theirs.GID, SourceIndex: c.source.index},
	}
	if ours.Atomics {
		attr.Access |= driver.AccessRemoteAtomic
	}
	if p.transport == RDMA {
		attr.Path = fabric.Address(p.local, p.remote, settings.TrafficClass, settings.ServiceLevel)
	} else if c.link != nil {
		attr.Path.GID = c.link.GID()
	}

	c.setup.Lock()
	defer c.setup.Unlock()
	if p.transport == SHM && c.qp != nil {
		c.card.queue.Lock()
		c.lane = c.card.lanes.enter(theirs.GID)
		c.card.queue.Unlock()
	}
	c.mu.Lock()
	c.peerID, c.nextFrame, c.peerNonce = theirs.Conn, theirs.Start, [wire.NonceSize]byte(theirs.Nonce)
	c.recvCredit = wire.NewRecvCredit(c.recvCredit.Window(), theirs.Start)
	c.peerReads, c.atomics, c.probed = reads > 0, ours.Atomics && theirs.Atomics, p.transport == TCP
	err := c.life.cause
	c.mu.Unlock()
	for state := driver.StateInit; err == nil && state <= driver.StateRTS; state++ {
		err = driver.Advance(c.qp, driver.RC, state, attr)
		c.connected = c.connected || err == nil
	}
	return err
}

// ackTimeout is the exponent with which the transport's retries take about half of PeerTimeout. A
// short one fails on a busy host, and a long one is slow to repair a loss.
func ackTimeout(peerTimeout time.Duration) uint8 {
	const unit = 4096 * time.Nanosecond
	return uint8(min(max(bits.Len64(uint64(peerTimeout/2/(retries+1)/unit))-1, 16), 22))
}

// probe sends the peer its nonce and waits for ours. On RDMA it fills a packet, since a path can
// pass small packets and drop full ones.
func (c *Conn) probe(ctx context.Context) error {
	c.mu.Lock()
	defer c.unlock()
	r := c.enqueueFrame(wire.KindProbe, 0)
	r.flags |= driver.Signaled
	r.body = append(append(r.body, c.peerNonce[:]...), make([]byte, c.choice.MTU)...)
	number := r.number
	c.pump()
	for c.life.stopping || !c.probed || !c.sendq.hasRetired(number) {
		if c.life.ended {
			return c.life.cause
		}
		if c.wait(ctx, &c.progress) != nil {
			return context.Cause(ctx)
		}
	}
	c.sendq.spare = nil // it has room for a packet, which an idle connection should not keep
	return nil
}

// attachSocket makes conn the connection's sign of life, or its link. It takes conn.
func (c *Conn) attachSocket(conn net.Conn) (err error) {
	c.setup.Lock()
	defer c.setup.Unlock()
	if c.qp == nil {
		_ = conn.Close() // the connection has ended already, and its user will learn why
		return nil
	}
	if c.socket, err = socket.Detach(conn); err != nil {
		return err
	}
	if c.link != nil {
		err = c.link.Start(c.socket.TakeFD())
	}
	c.mu.Lock() // the handler needs watch
	defer c.mu.Unlock()
	if c.link == nil {
		c.watch, err = c.card.shard.reactor.Watch(c.socket.FD(), c.socketReadable)
	}
	c.established = err == nil
	return err
}
