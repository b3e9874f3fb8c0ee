package mem

import "sync/atomic"

// CacheSize is the most bytes that a Cache's block holds.
const CacheSize = 1 << minClassBits

// A Cache keeps one small block of a pool for a connection, so that taking it and releasing it cost
// one locked instruction each. The pool counts the block as in use all the while. The zero Cache is
// empty, and its methods are safe from many goroutines.
//
//	         Adopt           last Unref
//	empty ----------> out --------------> idle
//	  ^                ^------- Get -------|
//	  +------------------------ Drop ------+      Close leads from any state to closed.
type Cache struct {
	state atomic.Pointer[Block] // nil if empty, &cacheOut, &cacheClosed, or else the idle block
}

// Only the addresses of these are used, as states of a Cache.
var cacheOut, cacheClosed Block

func isIdleBlock(state *Block) bool { return state != nil && state.chunk != nil }

// Get returns the block with one reference and n bytes, which is at most CacheSize. It returns nil if
// the block is out, or there is none.
func (c *Cache) Get(n int) *Block {
	b := c.state.Load()
	if !isIdleBlock(b) || !c.state.CompareAndSwap(b, &cacheOut) {
		return nil
	}
	b.data = b.data[:n]
	return b
}

// Adopt makes b come back to the cache whenever its last reference goes, unless the cache has a block
// or is closed. The caller has just taken b from a pool, for at most CacheSize bytes.
func (c *Cache) Adopt(b *Block) {
	if c.state.Load() == nil && c.state.CompareAndSwap(nil, &cacheOut) {
		b.cache = c
	}
}

// keep takes back the adopted block, or disowns it if the cache has closed.
func (c *Cache) keep(b *Block) bool {
	if c.state.CompareAndSwap(&cacheOut, b) {
		return true
	}
	b.cache = nil
	return false
}

// Idle reports whether the cache holds a block that nobody uses.
func (c *Cache) Idle() bool { return isIdleBlock(c.state.Load()) }

// Drop gives an idle block back to its pool.
func (c *Cache) Drop() {
	if b := c.state.Load(); isIdleBlock(b) && c.state.CompareAndSwap(b, nil) {
		disown(b)
	}
}

// Close gives the block back to its pool, now or when it is released, and adopts no other. It is safe
// to call twice.
func (c *Cache) Close() {
	if b := c.state.Swap(&cacheClosed); isIdleBlock(b) {
		disown(b)
	}
}

func disown(b *Block) {
	b.cache = nil
	b.chunk.returns.push(b, b)
}
