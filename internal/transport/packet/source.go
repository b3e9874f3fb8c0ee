package packet

import (
	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Source is a medium as the completion queue sees it.
type Source interface {
	// FD is readable while Events has something to do.
	FD() int
	// Events empties the descriptor, and reports whether the source needs a poll and arming. It runs
	// under no poll lock.
	Events() (bool, error)
	// Poll does a bounded amount of the medium's work, under the poll lock. It reports whether bytes have
	// moved, or work is left that could go on at once.
	Poll() (busy bool, err error)
	// Arm has the next work make the descriptor readable. It runs under the poll lock, and a poll follows.
	Arm() error
	// Fail ends every link, under the poll lock, after an error of the methods above.
	Fail(error)
}

// A device presents a Source to package completion, as a channel with one queue. The queue's entries are
// blank, because the source has delivered each packet before its poll returns.
type device struct {
	source Source
	parser *Parser
	tag    uint32
}

func (d *device) CreateCompChannel() (driver.CompChannel, error) { return d, nil }

func (d *device) CreateCQ(config driver.CQConfig) (driver.CQ, error) {
	d.tag = config.Tag
	return d, nil
}

func (d *device) FD() int { return d.source.FD() }

func (d *device) Events(tags []uint32) (int, error) {
	raised, err := d.source.Events()
	if !raised {
		return 0, err
	}
	tags[0] = d.tag
	return 1, err
}

func (d *device) Poll(entries []driver.WC) (n int, busy bool, err error) {
	busy, err = d.source.Poll()
	return min(d.parser.Flush(), len(entries)), busy, err
}

func (d *device) Arm(bool) error       { return d.source.Arm() }
func (d *device) Fail(err error)       { d.source.Fail(err) }
func (d *device) Complete([]driver.WC) {}
func (d *device) Entries() int         { return 0 }
func (d *device) Ack(int)              {}
func (d *device) Close() error         { return nil }
