package packet

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// The suites of the shm and tcp transports test the rest of this package.
func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type stamper struct{ transport.Handler }

func (stamper) Stamp() (consumed uint32, window int) { return 0, 0 }

func TestATicketIsNotReachedEarlyAfterBillionsOfFramesThatAskedForNoAnswer(t *testing.T) {
	for name, send := range map[string]func(*Outbox){
		"whole":     func(o *Outbox) { o.Advance(o.First().Unsent()) },
		"lone pack": func(o *Outbox) { o.TakePack(make([]byte, o.LonePack())) },
	} {
		l := &Link{handler: stamper{}}
		o := &l.Outbox
		o.link, o.last = l, 3<<30
		o.Next(wire.KindPack, 0)
		send(o)

		marker := o.Next(wire.KindCredit, 0)
		marker.Confirm = true
		ticket := marker.Ticket
		o.Advance(o.First().Unsent())
		o.Next(wire.KindPack, 0)
		send(o)
		require.False(t, o.Reached(ticket), name)
		o.answered(0, nil)
		require.True(t, o.Reached(ticket), name)
	}
}
