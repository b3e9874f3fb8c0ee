// Package packet is what the shm and tcp transports share: a connection as a sequence of packets, on any
// medium that keeps their order. A packet is a frame of the protocol, a one-sided operation, or an
// answer. docs/protocol.md has the bytes.
//
//	Link      one connection: it joins the parts below, and tears them down
//	  Outbox  packets that wait to leave or for their answers, under the send lock; its
//	          coalescer decides when messages wait for each other
//	  remote  exposed memory and one-sided operations, under the send lock
//	  inflow  the packet that is half received, under the poll lock
//	Shard     what the links of one reactor share: the completion queue, memory and a Parser
//
// A medium takes bytes from a link's Outbox, and gives those that arrive to the shard's Parser. It has no
// goroutine: it is the Source behind the shard's completion queue, so whoever polls does its work.
//
// A link always reads what arrives, since credit bounds the messages among it. So an answer never waits
// for the peer's application.
package packet
