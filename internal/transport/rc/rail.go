package rc

import (
	"errors"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// These methods are what package bond needs of a link, beyond the seam, to use it as a rail.

// Sibling makes another queue pair on the link's path. The caller must call Start.
func (l *Link) Sibling() (*Link, error) { return l.context.shard.NewLink(l.path) }

// Retarget corrects the peer's address, before Connect.
func (l *Link) Retarget(remote fabric.Candidate) {
	l.path.Remote = remote
	l.mtu = l.path.mtu()
}

// Registered reports whether an operation can use view without a pin.
func (l *Link) Registered(view mem.View) bool {
	_, ok := view.Block.Chunk().LKey(l.remote.memory.domain)
	return ok || len(view.Data) == 0
}

// CanBind reports whether a memory window can cover view. The kernel pins a window's memory for writing.
func (l *Link) CanBind(view mem.View) bool {
	refusal := view.Block.Chunk().Refusal(l.remote.memory.domain)
	return l.remote.abilities.Windows == nil && uint64(len(view.Data)) <= driver.MaxWindowSize &&
		writable(view) && (refusal == nil || !errors.Is(refusal, syscall.EFAULT))
}

// Fenced reports, from Handler.Freed on, whether the queue pair is gone, so that no byte can still land.
func (l *Link) Fenced() bool { return l.fenced }
