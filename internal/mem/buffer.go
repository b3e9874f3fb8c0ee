package mem

import (
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/track"
)

// Buffer turns the caller's reference into a handle to data and header, which lie in the block.
func (b *Block) Buffer(data, header []byte) Buffer {
	h := &b.own
	if b.shares.Load() != 0 { // another reference may be a handle that uses own
		h, _ = spareHandles.Get().(*handle)
	}
	return h.open(b, data, header)
}

// Part is Buffer for a block that holds many messages, and needs no atomic operation. One goroutine
// at a time calls it, with n counting from 0 each time that the block is handed out.
func (b *Block) Part(n int, data, header []byte) Buffer {
	if n >= len(b.parts) {
		b.parts = make([]handle, 2*n+1) // handles in use keep the old array alive
	}
	return b.parts[n].open(b, data, header)
}

func (h *handle) open(b *Block, data, header []byte) Buffer {
	h.block, h.data, h.header = b, data[:len(data):len(data)], header[:len(header):len(header)]
	h.item = track.Begin("buffer")
	return Buffer{h, h.generation.Load()}
}

// A handle is never freed while a Buffer points to it, so a stale one always finds a generation
// to differ from.
type handle struct {
	generation atomic.Uint64
	block      *Block
	data       []byte
	header     []byte
	item       *track.Item
	spare      bool // from spareHandles
}

var spareHandles = sync.Pool{New: func() any { return &handle{spare: true} }}

// A Buffer is a checked handle to part of a block. Every method but IsZero and Live panics once
// the handle has been released or taken.
type Buffer struct {
	handle     *handle
	generation uint64
}

// IsZero reports whether b is the zero Buffer, which never was a handle.
func (b Buffer) IsZero() bool { return b.handle == nil }

// Live reports whether b is a handle that has been neither released nor taken.
func (b Buffer) Live() bool { return b.handle != nil && b.handle.generation.Load() == b.generation }

func (b Buffer) live(use string) *handle {
	if !b.Live() {
		b.panicStale(use)
	}
	return b.handle
}

func (b Buffer) panicStale(use string) {
	if b.handle == nil {
		panic("verbena: " + use + " of a zero Buffer")
	}
	panic("verbena: " + use + " of a Buffer that was already released or sent")
}

// Bytes is the payload.
func (b Buffer) Bytes() []byte { return b.live("Bytes").data }

// Header is the header that a received message came with.
func (b Buffer) Header() []byte { return b.live("Header").header }

// Take ends the handle and gives its reference to the caller. Use names the caller in a panic.
func (b Buffer) Take(use string) View {
	h := b.handle
	if h == nil || !h.generation.CompareAndSwap(b.generation, b.generation+1) {
		b.panicStale(use)
	}
	view := View{h.block, h.data}
	if h.item != nil {
		h.item.End()
		h.item = nil
	}
	if h.spare {
		h.block = nil
		spareHandles.Put(h)
	}
	return view
}

// Share gives the caller a reference of its own, and leaves the handle alive.
func (b Buffer) Share(use string) View {
	h := b.live(use)
	h.block.Ref(1)
	return View{h.block, h.data}
}

// Release ends the handle.
func (b Buffer) Release() { b.Take("Release").Block.Unref() }

// Retain returns a second handle to the same bytes.
func (b Buffer) Retain() Buffer {
	view := b.Share("Retain")
	return view.Block.Buffer(view.Data, b.handle.header)
}

// Slice returns a second handle, to Bytes()[from:to].
func (b Buffer) Slice(from, to int) Buffer {
	if size := len(b.live("Slice").data); from < 0 || from > to || to > size {
		panic(fmt.Sprintf("verbena: Slice [%d:%d] of a Buffer of %d bytes", from, to, size))
	}
	view := b.Share("Slice")
	return view.Block.Buffer(view.Data[from:to], nil)
}

// Truncate shortens the payload to n bytes.
func (b Buffer) Truncate(n int) {
	h := b.live("Truncate")
	if n < 0 || n > len(h.data) {
		panic(fmt.Sprintf("verbena: Truncate to %d of a Buffer of %d bytes", n, len(h.data)))
	}
	h.data = h.data[:n:n]
}

// A View is bytes of a block, held by a reference that no user can see.
type View struct {
	Block *Block
	Data  []byte
}

// TotalLen is the length of views together.
func TotalLen(views []View) (n int) {
	for i := range views {
		n += len(views[i].Data)
	}
	return n
}

// SGE describes the view to a device, and registers its chunk there if need be.
func (v View) SGE(domain *Domain) (driver.SGE, error) {
	sge := driver.SGE{Addr: Addr(v.Data), Length: uint32(len(v.Data))}
	var registered bool
	if sge.LKey, registered = v.Block.chunk.LKey(domain); registered {
		return sge, nil
	}
	registration, err := v.Block.chunk.Register(domain)
	sge.LKey = registration.LKey
	return sge, err
}

// Addr is the address by which a device knows data.
func Addr(data []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(data)))) }
