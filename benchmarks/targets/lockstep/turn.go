//go:build linux && amd64

package main

import (
	"errors"
	"time"
)

// The pipes that join the two ends.
const (
	fromPeer = 3
	toPeer   = 4
)

// patience is how long, in milliseconds, an end stays frozen before it lets its other goroutines
// run, in case the peer's turn cannot end without them.
const patience = 250

var errPeerGone = errors.New("the other end has gone")

// These system calls keep the processor, so that no other goroutine runs meanwhile. The runner
// leaves them out of the counts by their names. A negative result is an errno.

func uncountedPoll(fd, milliseconds int) int
func uncountedReadByte(fd int) int
func uncountedWriteByte(fd int) int

func passTurn() error {
	if uncountedWriteByte(toPeer) != 1 {
		return errPeerGone
	}
	return nil
}

func awaitTurn() error {
	for {
		switch ready := uncountedPoll(fromPeer, patience); {
		case ready == 0:
			time.Sleep(20 * time.Millisecond) // long enough for the runtime to poll the network, also under callgrind
		case ready < 0: // a signal
		case uncountedReadByte(fromPeer) == 1:
			return nil
		default:
			return errPeerGone
		}
	}
}

func freezeUntilReadable(fd int) {
	for uncountedPoll(fd, -1) < 0 {
		continue
	}
}
