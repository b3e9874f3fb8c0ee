package bond

// receipts holds a rail's bulk writes from their completion until the peer's runtime has answered a later ping on
// that rail. A completion says only that the peer's NIC has the bytes. They could still be overtaken by a notice
// that comes through another NIC, or be lost with this one.
type receipts struct {
	rail  *rail
	jobs  queue[*job]
	asked int    // how many of them the outstanding ping covers
	ping  uint32 // its id
}

func (c *receipts) await(j *job) {
	if c.jobs.push(j); c.rail.state >= railLost {
		c.strand()
	}
}

// ask is called after a run of completions.
func (c *receipts) ask() {
	if c.asked == 0 && c.jobs.len() > 0 {
		c.asked, c.ping = c.jobs.len(), max(c.ping+1, 1)
		c.rail.sendPing().Control.ID = c.ping
	}
}

// receive handles an Ack on the rail.
func (c *receipts) receive(ping uint32) {
	for ; ping == c.ping && c.asked > 0; c.asked-- {
		c.jobs.pop().state = done
	}
	c.ask()
}

// strand is called when the rail is lost.
func (c *receipts) strand() {
	for c.asked = 0; c.jobs.len() > 0; {
		c.rail.courier.strand(c.jobs.pop())
	}
}
