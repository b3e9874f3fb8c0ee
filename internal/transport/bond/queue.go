package bond

// A queue is first in, first out, and reuses its memory.
type queue[T any] struct {
	ring        []T // its length is zero or a power of two
	first, size int
}

func (q *queue[T]) len() int { return q.size }

func (q *queue[T]) at(i int) T { return q.ring[(q.first+i)&(len(q.ring)-1)] }

func (q *queue[T]) push(item T) {
	q.makeRoom()
	q.ring[(q.first+q.size)&(len(q.ring)-1)] = item
	q.size++
}

func (q *queue[T]) pop() (item T) {
	item, q.ring[q.first] = q.ring[q.first], item
	q.first = (q.first + 1) & (len(q.ring) - 1)
	q.size--
	return item
}

func (q *queue[T]) makeRoom() {
	if q.size < len(q.ring) {
		return
	}
	ring := make([]T, max(2, 2*q.size))
	for i := range q.size {
		ring[i] = q.at(i)
	}
	q.ring, q.first = ring, 0
}

// shrink frees the memory of an empty queue.
func (q *queue[T]) shrink() {
	if q.size == 0 {
		*q = queue[T]{}
	}
}
