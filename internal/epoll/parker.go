package epoll

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"time"
)

// A Parker parks one goroutine at a time in Go's netpoller, until a descriptor is readable.
type Parker struct {
	file        *os.File
	raw         syscall.RawConn
	interrupted atomic.Bool
}

// NewParker watches a duplicate of fd, which must be non-blocking.
func NewParker(fd int) (*Parker, error) {
	dup, err := duplicate(fd)
	if err != nil {
		return nil, err
	}
	p := &Parker{file: os.NewFile(uintptr(dup), "verbena")}
	// A descriptor that the netpoller refused shows only by refusing a deadline.
	if err = p.file.SetReadDeadline(time.Time{}); err == nil {
		p.raw, err = p.file.SyscallConn()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("add descriptor to the netpoller: %w", err), p.file.Close())
	}
	return p, nil
}

// Park calls done, and again after each wake-up, until it returns true or Interrupt is called.
// The netpoller is edge-triggered, so done may return false only once it has emptied the
// descriptor. Park may also return for no reason.
func (p *Parker) Park(done func(fd uintptr) bool) error {
	err := p.raw.Read(done)
	if err == nil || !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	// The deadline is lifted first, so an Interrupt is either skipped before Park returns, when
	// the caller has yet to look at its condition, or takes effect on the next Park.
	err = p.file.SetReadDeadline(time.Time{})
	p.interrupted.Store(false)
	return err
}

// Interrupt ends the current Park, or else the next. It makes no system call.
func (p *Parker) Interrupt() {
	if !p.interrupted.Swap(true) {
		_ = p.file.SetReadDeadline(time.Unix(1, 0)) // fails only when closed, which ends Park too
	}
}

// Close ends Park with an error, waits for done to return, and closes the duplicate.
func (p *Parker) Close() error { return p.file.Close() }
