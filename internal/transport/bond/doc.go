// Package bond makes one link out of the queue pairs that a connection has on NICs. It stands between the
// session and package rc, and implements the same seam as rc does.
//
// A rail is the connection's share of one pair of NIC ports: a queue pair, and two more if memory is reached
// through a private domain in either direction. One rail, the carrier, takes this end's frames in order, and
// every rail takes bulk data. Whatever fails on a rail ends all of it.
//
//	Bond           the connection's lifetime, and what follows from the loss of a rail
//	  rail         one for each pair of ports; its courier posts operations, and its bindings open our memory
//	  sequencer    frames and ordered operations, held back until what came before them has landed
//	  replay       frames that the peer's runtime has not confirmed, to be sent again on the next carrier
//	  intake       frames that arrive, less those that come twice
//	  spreader     bulk operations, each given to the rail with the least in flight for its speed
//	  exposures    memory that is open to the peer, on whichever rails it asks for
//	  opener       makes rails, and makes them again with back-off
//	  watchdog     finds a rail that has gone silent while another works
//
// A connection with one pair of ports can lose nothing but itself, so it keeps no frames. Until it needs a
// private domain it is direct: every call goes straight to its only link.
//
// # No late byte
//
// An operation that was in flight on a lost rail is stranded until no byte of it can land. For a read that
// is when our own queue pair is gone. For a write it is when the peer says, with a RailDown, that its queue
// pair is. Only then is it posted again, or reported as ended. An atomic operation is never posted again.
//
// # Locks
//
// All the links of a bond share one send lock, which guards everything here but the intake. The intake's own
// lock comes between a poll lock and the send lock.
package bond
