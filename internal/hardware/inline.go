package hardware

import (
	"errors"
	"fmt"
	"sort"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// CreateQP creates a queue pair with as many of config.Caps.Inline bytes as the device allows, and
// returns how many it asked for in the end. No device reports that limit, so a refusal is followed
// by a search for it. A provider without the ibv_wr_* interface gets a classic queue pair.
func CreateQP(pd driver.PD, config driver.QPConfig) (qp driver.QP, inline int, err error) {
	qp, refusal := pd.CreateQP(config)
	if config.Extended && errors.Is(refusal, syscall.EOPNOTSUPP) {
		config.Extended = false
		qp, refusal = pd.CreateQP(config)
	}
	if !errors.Is(refusal, syscall.EINVAL) {
		return qp, config.Caps.Inline, refusal
	}
	var failures error
	most := sort.Search(config.Caps.Inline, func(n int) bool {
		config.Caps.Inline = n
		trial, err := pd.CreateQP(config)
		if err == nil {
			failures = errors.Join(failures, trial.Close())
		} else if !errors.Is(err, syscall.EINVAL) { // it says nothing of the limit
			failures = errors.Join(failures, err)
		}
		return err != nil
	}) - 1
	switch {
	case failures != nil:
		return nil, 0, errors.Join(refusal, failures)
	case most < 0:
		return nil, 0, fmt.Errorf("%w; %w", refusal, ErrQueueTooLarge)
	}
	config.Caps.Inline = most
	qp, err = pd.CreateQP(config)
	return qp, most, err
}

// ErrQueueTooLarge means that a queue pair was refused even with no inline data. mlx5 limits a
// queue's bytes, so sizes that are each allowed may not fit together.
var ErrQueueTooLarge = errors.New("try a lower SendDepth or SendSGE")

// An InlineLimit remembers a device's limit for queue pairs of one shape, so that only the first
// of them pays for the search. Its zero value knows nothing.
type InlineLimit struct {
	refused atomic.Int32 // the fewest bytes that are too many; 0 if unknown
}

// CreateQP is the package's function of that name.
func (l *InlineLimit) CreateQP(pd driver.PD, config driver.QPConfig) (driver.QP, error) {
	if refused := int(l.refused.Load()); refused > 0 {
		config.Caps.Inline = min(config.Caps.Inline, refused-1)
	}
	qp, inline, err := CreateQP(pd, config)
	if err == nil && inline < config.Caps.Inline {
		l.refused.Store(int32(inline + 1))
	}
	return qp, err
}
