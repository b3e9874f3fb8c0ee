package rc

import (
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/diagnose"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/reactor"
)

// A Shard holds the device contexts that one reactor serves.
type Shard struct {
	owner   *Transport
	index   int
	reactor *reactor.Reactor
	// plain holds what needs no registration, and what the pinned pools have no room for.
	plain  *mem.Pool
	survey *fabric.Survey

	mu       sync.Mutex // may be held across calls into a driver, so the reactor never takes it
	contexts map[*deviceContext]struct{}
	past     transport.Counters // of the contexts that were closed
	orphans  []*memory          // theirs too, while the user holds buffers from them
}

// NewShard adds a shard. The reactor stays the caller's, and must outlive it.
func (t *Transport) NewShard(r *reactor.Reactor) *Shard {
	s := &Shard{
		owner: t, index: len(t.shards), reactor: r, contexts: map[*deviceContext]struct{}{},
		plain: mem.NewPool(mem.PoolConfig{Access: driver.AccessLocalWrite}),
	}
	s.survey = fabric.NewSurvey(nics{s}, t.config.Addresses, diagnose.Explain)
	t.shards = append(t.shards, s)
	return s
}

// acquire returns a working device context, which the caller releases. One that has failed is replaced.
func (s *Shard) acquire(kind wire.Transport, name string) (*deviceContext, error) {
	s.closeFailed() // their pinned memory may be needed
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.contexts {
		if c.transport == kind && c.name == name && c.failure() == nil {
			c.users.Add(1)
			c.unused = 0
			return c, nil
		}
	}
	c, err := openContext(s, kind, name)
	if err != nil {
		return nil, err
	}
	s.contexts[c] = struct{}{}
	c.users.Add(1)
	return c, nil
}

// closeFailed closes the contexts that have failed and that nothing uses any more.
func (s *Shard) closeFailed() {
	s.closeWhere(func(c *deviceContext) bool { return c.failure() != nil })
}

// closeUnused closes the NICs that nothing has used for a while. The kernel cannot remove some devices while
// they are open.
func (s *Shard) closeUnused() {
	s.closeWhere(func(c *deviceContext) bool {
		if c.unused++; c.transport != wire.RDMA || c.unused < unusedTidyings {
			return false
		}
		s.survey.Invalidate() // no event will tell of a change now
		return true
	})
}

// closeWhere asks about each context that has no user.
func (s *Shard) closeWhere(due func(*deviceContext) bool) {
	failures := map[string]error{}
	s.mu.Lock()
	for c := range s.contexts {
		if c.users.Load() == 0 && due(c) {
			if err := s.closeContext(c); err != nil {
				failures[c.name] = err
			}
		}
	}
	s.mu.Unlock()
	for name, err := range failures { // the logger is the user's code, so it runs under no lock
		s.owner.config.Logger.Warn("verbena: a device did not close", "device", name, "error", err)
	}
}

func (s *Shard) closeContext(c *deviceContext) error {
	delete(s.contexts, c)
	s.past.Add(c.counters())
	err := c.close()
	if c.ready.Load() {
		s.orphans = append(s.orphans, c.memory)
	}
	s.orphans = slices.DeleteFunc(s.orphans, func(m *memory) bool { return m.usage().Mapped == 0 })
	return err
}

// workingContexts yields each context that has not failed, which stays open meanwhile.
func (s *Shard) workingContexts(yield func(*deviceContext) bool) {
	s.mu.Lock()
	contexts := slices.Collect(maps.Keys(s.contexts))
	for _, c := range contexts {
		c.users.Add(1)
	}
	s.mu.Unlock()
	more := true
	for _, c := range contexts {
		more = more && (c.failure() != nil || yield(c))
		c.release()
	}
}

// eachContext calls visit with each working context that is set up for links.
func (s *Shard) eachContext(visit func(*deviceContext)) {
	for c := range s.workingContexts {
		if c.ready.Load() {
			visit(c)
		}
	}
}

// Register pins a user's region on the devices in use. It is no error if that runs into the memlock limit,
// or if the kernel will not pin such memory: the region is then pinned piece by piece, or copied.
func (s *Shard) Register(region *mem.Region) (err error) {
	s.eachContext(func(c *deviceContext) {
		_, refusal := region.Chunk().Register(c.memory.domain)
		if refusal != nil {
			c.events.Read() // the device may have just failed
		}
		if _, overLimit := errors.AsType[*driver.MemlockError](refusal); !overLimit && c.failure() == nil &&
			!errors.Is(refusal, net.ErrClosed) && !errors.Is(refusal, syscall.EFAULT) {
			err = errors.Join(err, refusal)
		}
	})
	return err
}

// CatchUp delivers the completions that have been left waiting, before a timer judges a peer silent.
func (s *Shard) CatchUp() { s.eachContext(func(c *deviceContext) { c.queue.CatchUp() }) }

// Tidy gives back what has been idle for a while. Call it every second or two.
func (s *Shard) Tidy() {
	s.closeUnused()
	s.tidy(false)
}

func (s *Shard) tidy(now bool) {
	s.closeFailed()
	s.owner.pinned.Relax() // its refusal may be why no context is in working order
	err := s.plain.Trim()
	s.eachContext(func(c *deviceContext) {
		c.receives.tidy()
		err = errors.Join(err, c.memory.trim(now))
	})
	s.owner.config.Report(err)
}

// Close closes every device, once no link is left.
func (s *Shard) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var err error
	for c := range s.contexts {
		err = errors.Join(err, s.closeContext(c))
	}
	return errors.Join(err, s.plain.Close())
}
