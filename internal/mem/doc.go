// Package mem manages memory outside the Go heap.
//
// A [Chunk] is mapped in one piece, and registered with each device on demand. A [Block] is a counted
// range of a chunk, and a [Buffer] is a checked handle to a block. Blocks come from:
//
//   - a [Pool], by size class, for what users allocate and may hold for long;
//   - a [Cache], which keeps one small block of a pool for a connection;
//   - a [Ring], for memory that is mostly released in the order in which it was taken;
//   - a [Region], which is the user's own memory;
//   - a [Borrower], for shared memory that a peer has lent.
//
// Any goroutine may release a block. Pools and rings get theirs back through a lock-free stack, which
// they empty when they next allocate.
package mem
