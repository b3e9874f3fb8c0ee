//go:build race

package mem

// Poison fills released memory under the race detector, which cannot see outside the Go heap.
const Poison = 0xdb

func poison(block *Block) {
	data := block.data
	if len(data) > 0 {
		data[0] = Poison
	}
	for done := 1; done < len(data); done *= 2 {
		copy(data[done:], data[:done])
	}
}
