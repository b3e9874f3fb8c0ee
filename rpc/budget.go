package rpc

// A budget bounds the request bodies of a connection's calls. Both sides keep one. A body that is
// over the limit by itself is counted apart, and one such may be in flight. So any subset of what
// the client admitted fits too, in whatever order the server sees it.
type budget struct {
	limit, used int
	oversize    bool
}

func (b *budget) fits(size int) bool {
	if size > b.limit {
		return !b.oversize
	}
	return size <= b.limit-b.used
}

func (b *budget) take(size int) {
	if size > b.limit {
		b.oversize = true
	} else {
		b.used += size
	}
}

func (b *budget) give(size int) {
	if size > b.limit {
		b.oversize = false
	} else {
		b.used -= size
	}
}
