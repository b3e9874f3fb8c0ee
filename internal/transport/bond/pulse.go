package bond

import (
	"slices"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A pulse is what is known of a rail's health.
type pulse struct {
	unsettled  bool // frames were sent since the last ping
	pinged     bool // the peer's NIC has not acknowledged the last ping
	pingTicket transport.Ticket
	heard      bool // from that NIC, since the watchdog last looked
	examined   bool // the watchdog had pinged the rail by then
	vouches    bool // and it had answered the ping before that one

	portDown error // the event, while the local port is down
	// witness says that the rail was pinged because another's port went down.
	witness       bool
	witnessTicket transport.Ticket
}

func (r *rail) sendPing() *transport.Frame {
	f := r.control(wire.KindPing, wire.Control{})
	f.Confirm = true
	r.unsettled, r.pinged, r.pingTicket = false, true, f.Ticket
	return f
}

// ping makes sure that a completion is due.
func (r *rail) ping() {
	if !r.pinged {
		r.sendPing()
	}
}

// settle reports whether the peer's NIC has every frame, and otherwise has a completion tell us when it does.
func (r *rail) settle() bool {
	if r.unsettled {
		r.sendPing()
	}
	return !r.pinged
}

// beat is called when the rail has completions.
func (r *rail) beat() {
	r.heard = true
	link := r.main.parts.Link
	r.pinged = r.pinged && !link.Reached(r.pingTicket)
	if !r.witness || !link.Reached(r.witnessTicket) {
		return
	}
	r.witness = false
	for _, other := range slices.Clone(r.bond.rails.all) {
		if other.portDown != nil && r.portDown == nil {
			r.bond.lose(other, transport.Definite, other.portDown)
		}
	}
}

func (r *rail) busy() bool { return r.unsettled || r.pinged || r.courier.jobs > 0 }

// portChanged asks the other rails whether they work. This one is given up when one says so, and otherwise left
// to its retries, since all ports may be flapping together.
func (r *rail) portChanged(down error) {
	b := r.bond
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.portDown = down; down == nil || r.state >= railLost {
		return
	}
	for _, other := range b.rails.all {
		if other != r && other.state == railUp {
			other.sendPing()
			other.witness, other.witnessTicket = true, other.pingTicket
		}
	}
	b.flow(transport.Soon)
}
