package mem

import (
	"context"
	"errors"
	"sync"

	"github.com/verbena-rdma/verbena/internal/completion"
)

// awaitBlock joins waiters and, once it is first, calls take after each release until the result is
// not ErrExhausted. Meanwhile it drives q. The caller holds mu. Take collects from returns, whose
// notify function wakes waiters.
func awaitBlock(
	ctx context.Context, waiters *completion.WaitQueue, mu *sync.Mutex, returns *returnStack,
	q *completion.Queue, take func() (*Block, error),
) (block *Block, err error) {
	returns.watch()
	defer returns.unwatch()
	served := func() bool {
		block, err = take()
		return !errors.Is(err, ErrExhausted)
	}
	if interrupted := waiters.Await(ctx, q, mu, served); interrupted != nil {
		return nil, interrupted
	}
	return block, err
}
