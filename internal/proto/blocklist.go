package proto

import (
	"fmt"
	"math"
	"math/bits"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/transport"
)

// A BlockList is the ranges of a transfer, with what it takes to check them all in constant time. It
// keeps its first mistake for Check to report.
type BlockList struct {
	blocks              []transport.Block
	localEnd, remoteEnd int // the furthest that a block reaches
	bytes               int
	mistake             error
	users               atomic.Int32 // transfers that still read blocks
}

// Pages places equal ranges: page i starts at Offset + Indices[i]*Stride.
type Pages struct {
	Offset, Stride int
	Indices        []int
}

// Len counts the blocks.
func (l *BlockList) Len() int { return len(l.blocks) }

// Add appends a block.
func (l *BlockList) Add(local, remote, n int) {
	switch {
	case l.mistake != nil:
	case local < 0 || remote < 0 || n < 0:
		l.refuse("has a negative offset or length: local %d, remote %d, length %d", local, remote, n)
	case n > math.MaxInt-max(local, remote, l.bytes):
		l.refuse("overflows: local %d, remote %d, length %d", local, remote, n)
	default:
		l.blocks = append(l.blocks, transport.Block{Local: local, Remote: remote, Len: n})
		l.localEnd, l.remoteEnd, l.bytes = max(l.localEnd, local+n), max(l.remoteEnd, remote+n), l.bytes+n
	}
}

// AddPages appends a block of size bytes for each pair of indices. A stride of 0 stands for size.
func (l *BlockList) AddPages(size int, local, remote Pages) {
	for i := range min(len(local.Indices), len(remote.Indices)) {
		l.Add(l.place("local", local, i, size), l.place("remote", remote, i, size), size)
	}
	if len(local.Indices) != len(remote.Indices) {
		l.refuse("has a page at one end only: there are %d local indices and %d remote", len(local.Indices), len(remote.Indices))
	}
}

func (l *BlockList) place(end string, pages Pages, i, size int) int {
	index, stride := pages.Indices[i], pages.Stride
	if stride == 0 {
		stride = size
	}
	switch high, low := bits.Mul64(uint64(index), uint64(stride)); {
	case index < 0 || stride < 0 || pages.Offset < 0:
		l.refuse("has a negative %s place: offset %d, stride %d, index %d", end, pages.Offset, stride, index)
	case high != 0 || low > uint64(math.MaxInt-pages.Offset):
		l.refuse("overflows at its %s end: offset %d, stride %d, index %d", end, pages.Offset, stride, index)
	}
	return pages.Offset + index*stride
}

func (l *BlockList) refuse(format string, numbers ...any) {
	if l.mistake == nil {
		l.mistake = fmt.Errorf("block %d %s", len(l.blocks), fmt.Sprintf(format, numbers...))
	}
}

// Reset empties the list. It keeps the list's memory, unless a transfer still reads that.
func (l *BlockList) Reset() {
	if l.blocks = l.blocks[:0]; l.users.Load() > 0 {
		l.blocks = nil
	}
	l.localEnd, l.remoteEnd, l.bytes, l.mistake = 0, 0, 0, nil
}

// Check names the first block that is malformed, or does not fit memory of these sizes.
func (l *BlockList) Check(localSize, remoteSize int) error {
	if l.localEnd <= localSize && l.remoteEnd <= remoteSize {
		return l.mistake
	}
	for i, b := range l.blocks {
		if b.Local+b.Len > localSize {
			return fmt.Errorf("block %d is outside the local buffer of %d bytes: %d bytes at offset %d", i, localSize, b.Len, b.Local)
		}
		if b.Remote+b.Len > remoteSize {
			return fmt.Errorf("block %d is outside the remote range of %d bytes: %d bytes at offset %d", i, remoteSize, b.Len, b.Remote)
		}
	}
	return l.mistake
}
