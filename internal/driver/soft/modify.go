//go:build linux

package soft

import (
	"fmt"
	"math/bits"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func (q *qp) Modify(attr driver.QPAttr, mask driver.QPMask) error {
	d := q.dev
	if err := d.faults.enter(CallModify); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.finish(CallModify)
	if q.closed {
		return errClosed
	}
	if err := d.model.Attr.CheckModify(attr, mask); err != nil {
		return err
	}
	if mask&driver.AttrState == 0 {
		attr.State = q.attr.State
	}
	if d.gone && attr.State != driver.StateError {
		return errRemoved
	}
	if attr.State != driver.StateInit && attr.State != driver.StateRTS {
		d.catchUp()
	}
	from := q.attr.State
	if err := driver.CheckTransition(q.typ, from, attr.State, mask); err != nil {
		return err
	}
	next := merge(q.attr, attr, mask)
	if err := d.checkAttr(&next, mask); err != nil {
		return err
	}
	if mask&driver.AttrPath != 0 {
		l, err := d.resolve(next.Path)
		if err != nil {
			return err
		}
		l.attach(q)
	}

	switch attr.State {
	case driver.StateReset:
		q.reset()
		q.newQueues()
		return nil
	case driver.StateError:
		q.stop()
		return nil
	case driver.StateRTR:
		q.in.expected = next.RecvPSN
	case driver.StateRTS:
		if from == driver.StateRTR {
			q.out.headPSN = next.SendPSN
		}
	}
	next.State = attr.State
	q.attr = next
	return nil
}

// merge returns old with the fields of attr that mask selects, apart from the state.
func merge(old, attr driver.QPAttr, mask driver.QPMask) driver.QPAttr {
	assign(mask&driver.AttrAccess, &old.Access, attr.Access)
	assign(mask&driver.AttrPKeyIndex, &old.PKeyIndex, attr.PKeyIndex)
	assign(mask&driver.AttrPort, &old.Port, attr.Port)
	assign(mask&driver.AttrQKey, &old.QKey, attr.QKey)
	assign(mask&driver.AttrPath, &old.Path, attr.Path)
	assign(mask&driver.AttrMTU, &old.MTU, attr.MTU)
	assign(mask&driver.AttrTimeout, &old.Timeout, attr.Timeout)
	assign(mask&driver.AttrRetries, &old.Retries, attr.Retries)
	assign(mask&driver.AttrRNRRetries, &old.RNRRetries, attr.RNRRetries)
	assign(mask&driver.AttrRecvPSN, &old.RecvPSN, attr.RecvPSN&psnMask)
	assign(mask&driver.AttrMaxReadsOut, &old.MaxReadsOut, attr.MaxReadsOut)
	assign(mask&driver.AttrMinRNRTimer, &old.MinRNRTimer, attr.MinRNRTimer)
	assign(mask&driver.AttrSendPSN, &old.SendPSN, attr.SendPSN&psnMask)
	assign(mask&driver.AttrMaxReadsIn, &old.MaxReadsIn, attr.MaxReadsIn)
	assign(mask&driver.AttrDestQP, &old.DestQP, attr.DestQP)
	return old
}

func assign[T any](selected driver.QPMask, field *T, value T) {
	if selected != 0 {
		*field = value
	}
}

func (d *Device) checkAttr(attr *driver.QPAttr, mask driver.QPMask) error {
	if mask&driver.AttrPort != 0 {
		if err := checkPort(attr.Port); err != nil {
			return err
		}
	}
	if mtu := attr.MTU; mask&driver.AttrMTU != 0 && (mtu < 256 || mtu > d.model.MTU || bits.OnesCount(uint(mtu)) != 1) {
		return invalid("the MTU is %d, and the port takes a power of two from 256 to %d", mtu, d.model.MTU)
	}
	return checkLimits(
		limit{"the P_Key index", int(attr.PKeyIndex), 0, len(d.model.PKeys) - 1},
		limit{"the ack timeout", int(attr.Timeout), 0, 31},
		limit{"the retry count", int(attr.Retries), 0, 7},
		limit{"the RNR retry count", int(attr.RNRRetries), 0, 7},
		limit{"the RNR timer", int(attr.MinRNRTimer), 0, 31},
		limit{"the number of reads issued at once", int(attr.MaxReadsOut), 0, d.model.Attr.MaxReadsOut},
		limit{"the number of reads served at once", int(attr.MaxReadsIn), 0, d.model.Attr.MaxReadsIn},
		limit{"the destination queue pair", int(attr.DestQP), 0, psnMask})
}

func (d *Device) checkAddress(to driver.Address) error {
	if err := checkPort(to.Port); err != nil {
		return err
	}
	switch s := &d.switches; {
	case !to.Global:
		return invalid("device %s needs a global address", Name)
	case s.gidRemoved || to.SourceIndex != s.gidIndex:
		return fmt.Errorf("GID index %d is empty: %w: %w", to.SourceIndex, syscall.ENODATA, syscall.EINVAL)
	case s.portDown:
		return fmt.Errorf("port 1 is down: %w", syscall.ENETUNREACH)
	}
	return nil
}

// resolve returns the link to an address, which the caller must release.
func (d *Device) resolve(to driver.Address) (*link, error) {
	if err := d.checkAddress(to); err != nil {
		return nil, err
	}
	s := d.streams.byAlias[to.GID]
	if s == nil {
		return d.neighbour(to.GID)
	}
	l := &s.wire.link
	if l.err != nil {
		return nil, fmt.Errorf("the stream has ended (%s): %w", l.err.Error(), syscall.ENETUNREACH)
	}
	l.users++
	return l, nil
}
