// Package buffer has registered memory: buffers, the pools, rings and regions that they come from,
// and descriptors of a peer's memory.
//
// A [Pool] hands out memory from outside the Go heap, for messages. A [Ring] does so for memory that
// is used in order. A [Region] is memory of your own, such as a mapped file, and is what a peer can
// read and write. A [Remote] describes such memory to the peer.
package buffer
