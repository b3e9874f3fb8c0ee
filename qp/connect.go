package qp

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/hardware"
)

// maxNumber is the highest queue pair number and packet sequence number.
const maxNumber = 1<<24 - 1

// An Address is what a peer needs to reach a queue pair. It can travel as JSON, or through
// encoding/binary. For a peer that speaks another format, fill in the fields that it sends.
type Address struct {
	GID  device.GID // may be zero within an InfiniBand subnet
	QP   uint32
	PSN  uint32 // of the first packet that it sends
	QKey uint32 // for UD; 0 stands for our own
	LID  uint16
	MTU  uint16 // 0 stands for our own
	// Reads is how many reads and atomics it serves at once; 0 stands for 1.
	Reads uint8
}

// Address is the queue pair's own address. Its PSN is random, and changes with each reset.
func (q *QP) Address() Address {
	q.control.Lock()
	defer q.control.Unlock()
	return Address{
		GID: q.local.GID, QP: q.number, PSN: q.psn, QKey: cmp.Or(q.config.QKey, defaultQKey),
		LID: q.local.LID, MTU: uint16(q.local.MTU), Reads: readDepth(q.device.Attr().MaxReadsIn),
	}
}

func readDepth(limit int) uint8 { return uint8(min(limit, math.MaxUint8)) }

// Connect joins an RC or UC queue pair to its peer, and makes it ready to send. It may block while
// the peer's GID is resolved.
//
// Both ends connect, and should tell each other when they have. Until then RC sends again for
// about two seconds, and UC loses the message.
func (q *QP) Connect(peer Address) error {
	if err := q.lock(); err != nil {
		return err
	}
	defer q.control.Unlock()
	switch {
	case q.config.Type == UD:
		return fmt.Errorf("UD has no connections; send with an AddressHandle: %w", errors.ErrUnsupported)
	case peer.MTU != 0 && !validMTU(int(peer.MTU)):
		return fmt.Errorf("the peer's MTU is %d, and not a power of two from 256 to 4096", peer.MTU)
	}
	path, err := q.pathTo(peer)
	if err != nil {
		return err
	}
	limits := q.device.Attr()
	attr := Attr{
		Path: path, MTU: min(q.local.MTU, cmp.Or(int(peer.MTU), q.local.MTU)),
		DestQP: peer.QP, RecvPSN: peer.PSN, SendPSN: q.psn,
		MaxReadsIn: readDepth(limits.MaxReadsIn), MaxReadsOut: min(readDepth(limits.MaxReadsOut), max(peer.Reads, 1)),
		Timeout: hardware.AckTimeout(cmp.Or(q.config.AckTimeout, defaultAckTimeout)), Retries: hardware.Retries,
		MinRNRTimer: hardware.RNRTimer, RNRRetries: hardware.RNRForever,
	}
	if q.config.NoRNRRetry {
		attr.RNRRetries = 0
	}
	if err := q.advance(StateRTR, attr); err != nil {
		return err
	}
	return q.advance(StateRTS, attr)
}

// prepare takes a queue pair from RESET as far as it goes without a peer.
func (p *pair) prepare() error {
	p.psn = rand.Uint32N(maxNumber + 1)
	if p.config.Manual {
		return nil
	}
	attr := Attr{Port: p.local.Port, QKey: cmp.Or(p.config.QKey, defaultQKey), SendPSN: p.psn, Access: AccessWrite}
	if p.config.Type == RC {
		attr.Access |= AccessRead
		if p.device.Has(device.Atomics) {
			attr.Access |= AccessAtomic
		}
	}
	last := StateInit
	if p.config.Type == UD {
		last = StateRTS
	}
	for state := StateInit; state <= last; state++ {
		if err := p.advance(state, attr); err != nil {
			return err
		}
	}
	return nil
}

// chooseAddress settles the port, the GID and the sizes that follow from them.
func (p *pair) chooseAddress() error {
	config := &p.config
	p.local.Port = cmp.Or(config.Port, 1)
	port, err := p.device.Port(p.local.Port)
	switch {
	case err != nil:
		return err
	case config.Manual:
	case config.GID != nil:
		p.local.GID, p.local.GIDType, p.ifIndex = config.GID.GID, config.GID.Type, config.GID.IfIndex
		p.local.LinkLayer, p.local.LID = port.LinkLayer, port.LID
		if _, err := p.sourceIndex(); err != nil {
			return err
		}
	default:
		selector := fabric.Selector{Device: p.device.Attr().Name, Port: config.Port}
		candidates, err := fabric.Candidates(p.device.Context(), []fabric.Selector{selector}, netip.Addr{})
		if err != nil {
			return err
		}
		p.local = candidates[0]
		if port, err = p.device.Port(p.local.Port); err != nil {
			return err
		}
	}
	if p.local.MTU, err = p.device.Limit("MTU", config.MTU, port.MTU, port.MTU); err != nil {
		return err
	}
	p.limits.Message = min(port.MaxMessage, math.MaxUint32)
	if config.Type == UD {
		p.limits.Message = int64(p.local.MTU)
	}
	return nil
}

// sourceIndex looks the local GID up afresh, since it moves when a link goes down and up.
func (p *pair) sourceIndex() (int, error) {
	table, err := p.device.GIDs(p.local.Port)
	if err != nil {
		return 0, err
	}
	i := slices.IndexFunc(table, func(e driver.GIDEntry) bool {
		return e.GID == p.local.GID && e.Type == p.local.GIDType && (p.ifIndex == 0 || e.IfIndex == p.ifIndex)
	})
	if i < 0 {
		return 0, fmt.Errorf("port %d has no %v GID %v", p.local.Port, p.local.GIDType, p.local.GID)
	}
	return table[i].Index, nil
}

func (p *pair) pathTo(peer Address) (path Path, err error) {
	local := p.local
	switch {
	case p.config.Manual:
		return Path{}, errors.New("a manual queue pair has no GID to connect from; use Modify")
	case peer.QP > maxNumber || peer.PSN > maxNumber:
		return Path{}, fmt.Errorf("the peer's QP %#x and PSN %#x must fit 24 bits", peer.QP, peer.PSN)
	case peer.GID == device.GID{} && local.LinkLayer != device.LinkInfiniBand:
		return Path{}, fmt.Errorf("the peer's address has no GID, which the link layer (%v) needs", local.LinkLayer)
	}
	if local.GIDIndex, err = p.sourceIndex(); err != nil {
		return Path{}, err
	}
	remote := fabric.Candidate{GID: peer.GID, LID: peer.LID}
	return fabric.Address(local, remote, p.config.TrafficClass, p.config.ServiceLevel), nil
}
