// Package shm is the transport between processes of one host. Two shards share one segment of memory, whose
// two rings carry the packets of all the connections between them.
//
//	meeting.go   how a client finds a server's socket and passes it a segment; policy.go says with whom
//	segment.go   the layout of that memory, and ring.go its records
//	peer.go      one segment with its links: outflow.go writes, inflow.go reads, and doorbell.go wakes
//	directory.go which peers a shard has, and for how long
//	arena.go     the memory that messages are lent from; only processes of one user have it
//	source.go    which peers a poll looks at
//
// The peer can write anything into a segment at any time. So each value is read once and checked, and a
// message's bytes are copied out before they are parsed, unless they were lent. A broken rule of a ring or
// an arena ends all the connections on that segment.
//
// Each word that hands memory over, or asks for the doorbell, is used only through sync/atomic. Plain bytes
// are written before the store that gives them away, and read after the load that sees it. A side that is
// about to sleep stores its flag and then looks again; the other stores its work and then loads the flag.
//
// The links of one peer share its send lock, since they share its ring.
package shm
