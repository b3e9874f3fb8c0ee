package rpc

// A budget bounds the request bodies of a connection's calls. Both sides keep one. A body that is
// over the limit by itself is counted apart, and one such may be in flight. So any subset of what
// the client admitted fits too, in whatever order the server sees it.
type budget struct {
	limit, used int
	oversize    bool
	// exempt is the longest body that is not counted, so that small calls never wait for bulk to be answered.
	// The limit on calls bounds such bodies to an eighth of the budget.
	exempt int
}

func newBudget(l limits) budget {
	b := budget{limit: l.bytes}
	if l.streams > 0 { // a server of the first release counts every body
		b.exempt = min(smallBody, l.bytes/8/l.calls)
	}
	return b
}

func (b *budget) fits(size int) bool {
	if size > b.limit {
		return !b.oversize
	}
	return size <= b.exempt || size <= b.limit-b.used
}

func (b *budget) take(size int) {
	if size > b.limit {
		b.oversize = true
	} else if size > b.exempt {
		b.used += size
	}
}

func (b *budget) give(size int) {
	if size > b.limit {
		b.oversize = false
	} else if size > b.exempt {
		b.used -= size
	}
}
