package hardware

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const (
	trialSize = 256
	// trialWait bounds the wait for one request. A NIC takes microseconds.
	trialWait = 250 * time.Millisecond
)

var errSilent = errors.New("no completion came")

// A loop is a queue pair that is connected to itself, with all that it needs.
type loop struct {
	device  driver.Device
	trial   Trial
	pd      driver.PD
	cq      driver.CQ
	qp      driver.QP
	memory  []byte
	region  driver.MR
	objects []io.Closer // in the order of creation
}

// withLoop calls use, unless no loop can be made. Its error is only for what could not be freed.
func withLoop(device driver.Device, trial Trial, use func(*loop)) error {
	l := &loop{device: device, trial: trial, memory: make([]byte, 2*trialSize)}
	if l.open() == nil {
		use(l)
	}
	for _, object := range slices.Backward(l.objects) {
		if err := object.Close(); err != nil {
			unfreed.Store(l, nil)
			return fmt.Errorf("end the trial of device %s: %w", device.Attr().Name, err)
		}
	}
	return nil
}

// unfreed keeps from the collector the loops whose memory a device may still reach.
var unfreed sync.Map

func (l *loop) open() (err error) {
	if l.pd, err = l.device.AllocPD(); err != nil {
		return err
	}
	l.objects = append(l.objects, l.pd)
	if l.cq, err = l.device.CreateCQ(driver.CQConfig{Entries: 4}); err != nil {
		return err
	}
	l.objects = append(l.objects, l.cq)
	access := driver.AccessLocalWrite
	if l.trial.Windows {
		access |= driver.AccessWindowBind
	}
	if l.region, err = l.pd.Register(l.memory, access); err != nil {
		return err
	}
	l.objects = append(l.objects, l.region)
	l.qp, _, err = CreateQP(l.pd, driver.QPConfig{
		Type: driver.RC, SendCQ: l.cq, RecvCQ: l.cq,
		Caps: driver.QPCaps{SendDepth: 2, RecvDepth: 1, SendSGE: 1, RecvSGE: 1, Inline: l.trial.Inline},
	})
	if err != nil {
		return err
	}
	l.objects = append(l.objects, l.qp)
	return l.connect()
}

func (l *loop) connect() error {
	reads := uint8(min(l.device.Attr().MaxReadsIn, l.device.Attr().MaxReadsOut, 1))
	attr := driver.QPAttr{
		Port: l.trial.Path.Port, Path: l.trial.Path, PKeyIndex: l.trial.PKeyIndex, MTU: l.trial.MTU, DestQP: l.qp.Num(),
		Access: driver.AccessRemoteRead | driver.AccessRemoteWrite, MaxReadsIn: reads, MaxReadsOut: reads,
		Timeout: AckTimeout(trialWait), Retries: Retries, RNRRetries: RNRForever, MinRNRTimer: RNRTimer,
	}
	for state := driver.StateInit; state <= driver.StateRTS; state++ {
		if err := driver.Advance(l.qp, driver.RC, state, attr); err != nil {
			return err
		}
	}
	return nil
}

// halves gives two ranges of n bytes.
func (l *loop) halves(n int) (first, second []byte) { return l.memory[:n], l.memory[trialSize:][:n] }

func (l *loop) at(data []byte) []driver.SGE {
	return []driver.SGE{{Addr: uint64(uintptr(unsafe.Pointer(&data[0]))), Length: uint32(len(data)), LKey: l.region.LKey()}}
}

// do posts a request, and waits for this many completions.
func (l *loop) do(wr driver.SendWR, completions int) error {
	wr.Flags |= driver.Signaled
	if _, err := l.qp.PostSend([]driver.SendWR{wr}); errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.EOPNOTSUPP) {
		return defect{err}
	} else if err != nil {
		return err
	}
	var wc [1]driver.WC
	for deadline := time.Now().Add(trialWait); completions > 0; {
		n, busy, err := l.cq.Poll(wc[:])
		switch {
		case err != nil:
			return err
		case n == 1 && wc[0].Status != driver.StatusSuccess:
			return l.blame(wr.Op, wc[0])
		case n == 1:
			completions--
		case time.Now().After(deadline):
			return errSilent
		case !busy:
			time.Sleep(10 * time.Microsecond) // a device in software needs the processor
		}
	}
	return nil
}

// blame does not hold a failure against the request if the port or the device has failed under it.
func (l *loop) blame(op driver.Op, wc driver.WC) error {
	failure := &driver.CompletionError{Op: op, Status: wc.Status, Vendor: wc.Vendor}
	port, err := l.device.Port(l.trial.Path.Port)
	if err != nil || port.State != driver.PortActive ||
		wc.Status == driver.StatusRetriesExceeded || wc.Status == driver.StatusFlushed || wc.Status == driver.StatusFatal {
		return failure
	}
	return defect{failure}
}
