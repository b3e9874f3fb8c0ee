package bond

import (
	"fmt"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/transport"
)

// The states of a job:
//
//	free --a rail is chosen--> assigned --> posted --> done       (a bulk write: after its receipt)
//	  ^---------refused, or lost--/           | the rail is lost
//	  ^-----no byte can land any more----- stranded --an atomic operation--> done
type jobState uint8

const (
	free jobState = iota
	assigned
	posted
	stranded
	done
)

// A job is an operation that has not been reported yet. It holds the reference of its local view.
type job struct {
	op    transport.Operation
	size  int
	state jobState
	rail  *rail // from assigned to stranded
	pin   *pin
	err   error // once it is done

	refusedBy []*rail // that could not pin its memory, at either end
	refusal   error
}

var spareJobs = sync.Pool{New: func() any { return new(job) }}

func newJob(op *transport.Operation, p *pin) *job {
	j, _ := spareJobs.Get().(*job)
	j.op, j.size, j.pin = *op, op.Size(), p
	return j
}

func (j *job) reads() bool { return j.op.Op == driver.OpRead }

func (j *job) atomic() bool { return j.op.Op == driver.OpFetchAdd || j.op.Op == driver.OpCompareSwap }

func (j *job) refused(r *rail) bool { return slices.Contains(j.refusedBy, r) }

// unassign makes the job free for any rail.
func (j *job) unassign() {
	j.pin.Close()
	j.state, j.rail, j.pin = free, nil, nil
}

func (j *job) fail(err error) {
	j.unassign()
	j.state, j.err = done, err
}

// landed is called for a stranded job once none of its bytes can land any more.
func (j *job) landed() {
	if j.atomic() {
		j.fail(fmt.Errorf("%w: %w", transport.ErrOutcomeUnknown, j.rail.cause))
	} else {
		j.unassign()
	}
}

// report gives the job's memory back first, so that whoever learns of the outcome finds it free.
func (j *job) report(b *Bond) {
	j.op.Local.Block.Unref()
	b.handler.Completed(&j.op, j.err)
	*j = job{}
	spareJobs.Put(j)
}
