package main

import (
	"fmt"
	"hash/crc32"
	"sync"
)

// A checksum stands for a message.
type checksum struct{ HeaderLen, Len, CRC uint32 }

func checksumOf(header, payload []byte) checksum {
	return checksum{uint32(len(header)), uint32(len(payload)), crc32.Update(crc32.ChecksumIEEE(header), crc32.IEEETable, payload)}
}

func (want checksum) verify(got checksum) error {
	if got != want {
		return fmt.Errorf("%w: got %+v, want %+v", errCorrupt, got, want)
	}
	return nil
}

// A ledger matches the messages that were accepted with their echoes. Either can be ahead, since an
// echo may arrive before the call that sent its message has returned.
type ledger struct {
	mu               sync.Mutex
	accepted, echoed []checksum
}

func (l *ledger) enter(accepted, echoed []checksum) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.accepted, l.echoed = append(l.accepted, accepted...), append(l.echoed, echoed...)
	for ; len(l.accepted) > 0 && len(l.echoed) > 0; l.accepted, l.echoed = l.accepted[1:], l.echoed[1:] {
		if err := l.accepted[0].verify(l.echoed[0]); err != nil {
			return err
		}
	}
	return nil
}

// balance is called when all has been entered. Only after a clean end is every echo due.
func (l *ledger) balance(clean bool) error {
	if len(l.echoed) > 0 || clean && len(l.accepted) > 0 {
		return fmt.Errorf("%w: %d messages have no echo, and %d echoes no message", errCorrupt, len(l.accepted), len(l.echoed))
	}
	return nil
}
