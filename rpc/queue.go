package rpc

// A queue is a doubly linked list whose nodes are part of their owners, so it allocates nothing.
type queue[T any] struct {
	head, tail *node[T]
	len        int
}

type node[T any] struct {
	owner      T
	prev, next *node[T]
	queued     bool
}

func (q *queue[T]) push(n *node[T]) {
	n.prev, n.queued = q.tail, true
	if q.tail == nil {
		q.head = n
	} else {
		q.tail.next = n
	}
	q.tail = n
	q.len++
}

func (q *queue[T]) remove(n *node[T]) {
	if n.prev == nil {
		q.head = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		q.tail = n.prev
	} else {
		n.next.prev = n.prev
	}
	n.prev, n.next, n.queued = nil, nil, false
	q.len--
}

func (q *queue[T]) pop() T {
	n := q.head
	q.remove(n)
	return n.owner
}
