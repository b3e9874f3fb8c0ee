//go:build !linux

package epoll

import (
	"errors"
	"fmt"
	"time"
)

var errUnsupported = fmt.Errorf("epoll needs Linux: %w", errors.ErrUnsupported)

// A Set is an epoll instance.
type Set struct{}

// New fails.
func New() (*Set, error) { return nil, errUnsupported }

// FD is invalid.
func (*Set) FD() int { return -1 }

// Add fails.
func (*Set) Add(int, Events, uint64) error { return errUnsupported }

// Modify fails.
func (*Set) Modify(int, Events, uint64) error { return errUnsupported }

// Remove fails.
func (*Set) Remove(int) error { return errUnsupported }

// Poll fails.
func (*Set) Poll([]Ready) (int, error) { return 0, errUnsupported }

// Close fails.
func (*Set) Close() error { return errUnsupported }

// A Timer cannot be created here.
type Timer int

// NewTimer fails.
func NewTimer() (Timer, error) { return -1, errUnsupported }

// Set does nothing.
func (Timer) Set(time.Duration) {}

// Expired is false.
func (Timer) Expired() bool { return false }

// Close fails.
func (Timer) Close() error { return errUnsupported }

// YieldThread does nothing.
func YieldThread() {}

func duplicate(int) (int, error) { return -1, errUnsupported }
