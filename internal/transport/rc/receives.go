package rc

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// receiveMemory is a device context's receiveQueue or, if it can have none, its receiveStock.
type receiveMemory interface {
	tidy()
	whileSteady(count func(slots int))
	close() error
}

// receiveRequests is room for the work requests of one post.
type receiveRequests struct{ wrs []driver.RecvWR }

// get returns n requests of one range each, which are valid until the next call.
func (r *receiveRequests) get(n int) []driver.RecvWR {
	if n > len(r.wrs) {
		sges := make([]driver.SGE, 2*n)
		r.wrs = make([]driver.RecvWR, 2*n)
		for i := range r.wrs {
			r.wrs[i].SGEs = sges[i : i+1]
		}
	}
	return r.wrs[:n]
}

func describeReceive(wr *driver.RecvWR, id uint64, block *mem.Block, domain *mem.Domain) {
	lkey, _ := block.Chunk().LKey(domain)
	wr.ID, wr.SGEs[0] = id, driver.SGE{Addr: mem.Addr(block.Bytes()), Length: uint32(len(block.Bytes())), LKey: lkey}
}
