package mem

import (
	"errors"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Budget caps the memory of pools and rings that some domains pin between them. It also remembers where the
// system refused, so that a caller with a fallback does not pay for a refusal on each message.
// The nil Budget allows everything.
type Budget struct {
	mu      sync.Mutex
	limit   int
	used    int
	ceiling int   // at most limit
	refusal error // why nothing above ceiling is allowed
}

// ErrExhausted means that a pool, a ring or a budget is at its limit.
var ErrExhausted = errors.New("no registered memory is free")

// NewBudget allows limit bytes.
func NewBudget(limit int) *Budget {
	return &Budget{limit: limit, ceiling: limit, refusal: ErrExhausted}
}

// Relax forgets the system's refusals, since others may have unlocked memory.
func (b *Budget) Relax() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ceiling, b.refusal = b.limit, ErrExhausted
}

// Check says why n more bytes would be refused now, if they would.
func (b *Budget) Check(n int) error { return b.admit(n, 0) }

func (b *Budget) take(n int) error { return b.admit(n, n) }

// admit counts taken bytes as used, if there is room for needed.
func (b *Budget) admit(needed, taken int) error {
	if b == nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.used+needed > b.ceiling {
		return b.refusal
	}
	b.used += taken
	return nil
}

func (b *Budget) give(n int) { b.refused(n, nil) }

// refused gives back n bytes, which the system did not allow if err is a MemlockError.
func (b *Budget) refused(n int, err error) {
	if b == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if isMemlock(err) {
		b.ceiling, b.refusal = b.used-1, err
	}
	b.used -= n
}

func isMemlock(err error) bool {
	_, ok := errors.AsType[*driver.MemlockError](err)
	return ok
}
