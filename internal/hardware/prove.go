package hardware

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Trial says what to try on a device, and how it reaches itself.
type Trial struct {
	Path      driver.Address
	PKeyIndex uint16
	MTU       int
	Inline    int // the most bytes to send inline; may be 0
	Windows   bool
}

// Defects says why features that a device reports do not work. An error is nil if its feature worked, and also if
// nothing could be told.
type Defects struct {
	Inline, Windows error
	// Untried says that a trial could not be made, and may be worth making again.
	Untried bool
}

// Prove tries out inline sends and memory windows, on queue pairs that are connected to themselves. It blames a
// feature only for a wrong result, and never for a lack of resources or for silence. It may block for half a second.
// The error is for what it could not free.
func Prove(device driver.Device, trial Trial) (found Defects, err error) {
	if trial.Inline == 0 && !trial.Windows {
		return found, nil
	}
	var loops bool // not every device or switch turns a packet round
	found.Untried = true
	err = withLoop(device, trial, func(l *loop) {
		found.Untried = trial.Windows
		if loops = l.echo(trialSize, 0) == nil; loops {
			found.Inline = onlyDefect(l.proveInline())
		}
	})
	if trial.Windows && err == nil {
		err = withLoop(device, trial, func(l *loop) {
			outcome := l.proveWindow(loops)
			found.Windows = onlyDefect(outcome)
			found.Untried = outcome != nil && found.Windows == nil && !errors.Is(outcome, errSilent)
		})
	}
	return found, err
}

// A defect is a wrong result, as opposed to a step that could not be taken.
type defect struct{ error }

func onlyDefect(err error) error {
	if d, ok := errors.AsType[defect](err); ok {
		return d.error
	}
	return nil
}

// proveInline sends lengths that do and do not end on a word, since providers copy such data by words.
func (l *loop) proveInline() error {
	most := min(l.qp.Caps().Inline, l.trial.Inline, trialSize)
	for _, n := range []int{most, most - 1, most * 2 / 3, most / 3} {
		if n <= 0 {
			break
		}
		if err := l.echo(n, driver.Inline); err != nil {
			return err
		}
	}
	return nil
}

// echo sends n bytes, and checks what arrives.
func (l *loop) echo(n int, flags driver.SendFlags) error {
	from, to := l.halves(n)
	_, _ = rand.Read(from) // never fails
	if _, err := l.qp.PostRecv([]driver.RecvWR{{SGEs: l.at(to)}}); err != nil {
		return err
	}
	wr := driver.SendWR{Op: driver.OpSend, Flags: flags, SGEs: l.at(from)}
	if flags == driver.Inline {
		wr.SGEs, wr.Data = nil, from
	}
	if err := l.do(wr, 2); err != nil {
		return err
	}
	if !bytes.Equal(from, to) {
		return defect{fmt.Errorf("a send of %d bytes arrived with other bytes", n)}
	}
	return nil
}

// proveWindow binds a window, reads through it if packets turn round, and invalidates it.
func (l *loop) proveWindow(loops bool) error {
	window, err := AllocWindow(l.pd)
	if errors.Is(err, syscall.EOPNOTSUPP) {
		return defect{err}
	} else if err != nil {
		return err
	}
	l.objects = append(l.objects, &window)
	from, to := l.halves(trialSize)
	_, _ = rand.Read(from) // never fails
	key, address := window.NextKey(), l.at(from)[0].Addr
	var bind driver.SendWR
	window.DescribeBind(&bind, key, l.region, address, len(from), driver.AccessRemoteRead|driver.AccessRemoteWrite)
	if err := l.do(bind, 1); err != nil {
		return err
	}
	if loops && l.device.Attr().MaxReadsOut > 0 {
		if err := l.do(driver.SendWR{Op: driver.OpRead, SGEs: l.at(to), RemoteAddr: address, RKey: key}, 1); err != nil {
			return err
		}
		if !bytes.Equal(from, to) {
			return defect{errors.New("a read through a window brought other bytes")}
		}
	}
	return l.do(driver.SendWR{Op: driver.OpLocalInvalidate, RKey: key}, 1)
}
