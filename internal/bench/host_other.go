//go:build !linux

package bench

import (
	"errors"
	"time"
)

func cpuTime() time.Duration { return 0 }

func residentAndFDs() (resident, fds int64, err error) { return 0, 0, errors.ErrUnsupported }

func heldMemory() (int64, error) { return 0, errors.ErrUnsupported }

func mapMemory(int) ([]byte, error) { return nil, errors.ErrUnsupported }

func unmapMemory([]byte) error { return errors.ErrUnsupported }

func nap(d time.Duration) { time.Sleep(d) }
