// Package soft is the soft device: verbs in pure Go, over shared memory or a stream socket. It is
// as strict as a NIC, so that what works on it works on one. [Faults] makes it misbehave for tests.
//
// It is a plain model, and is not tuned for speed. It serves tests, the verbs layer on a host with no
// NIC, and peers that speak wire version 1 on shm and tcp. For those peers, what it puts into shared
// memory and on sockets is a released format, which must not change.
//
// # Progress
//
// The device has no goroutine. CQ.Poll, PostSend and CompChannel.Events do its work, under one lock
// for each context. So each CQ must be polled about every millisecond, or be armed with its channel's
// descriptor watched. That descriptor is an epoll set of everything that can bring work: doorbells,
// sockets, the listener, and a timer that runs only while something waits for a deadline.
//
// A poll scans only the hot links, so that idle ones cost nothing, and looks at the epoll set for the
// rest every few microseconds. A stream goes cold as soon as it has no work. A ring goes cold after a
// millisecond or two, and asks its peer for the doorbell. A hot ring asks for it only while a CQ is
// armed or has never been polled.
//
// # Protocol
//
// A link carries packets between two contexts, in order and without loss, for all their queue pairs
// in turn. A packet is a header of 24 bytes, 32 more for any request but a plain send, and a payload.
// A request has one sequence number however many packets it takes.
//
// A link is always drained. The responder carries a request out or refuses it; after a refusal it
// ignores the rest of that attempt, and the requester waits and goes back. Where a NIC would hear
// nothing, because the queue pair is gone or not ready or the link is cut, the refusal says so, and
// only then does the ack timeout run. A peer that is merely slow never times out.
//
// Every packet acknowledges the requests that are done. An ack goes by itself only if a request asked
// for one and no packet has carried it by the next empty poll, by Arm, or when many are owed.
//
// # Shared memory
//
// A context listens on an abstract Unix socket named for its GID. The dialler checks the listener's
// user, and sends it a sealed memfd, whose pages are all reserved, and an eventfd for each side. It
// can write at once. The socket then only tells of the peer's end. The link is freed when neither
// side uses it. Contexts that dial each other at the same instant get two, of which one falls out of
// use.
//
// The memfd holds a control page and a ring for each direction. A record starts on a cache line, with
// a stamp of 8 bytes that holds its position and the size of the packet after it. The stamp is stored
// last, atomically, and is all that a reader watches. Nothing read from the memfd is trusted.
//
// A multicast sender finds the members in /proc/net/unix, and sends a copy on a link to each.
//
// # Streams
//
// A [Stream] frames each packet with the length of its payload, in 4 bytes. All numbers are
// little-endian. Input and output pass through buffers, which a stream holds only while they are in
// use. A message that stalls half-way gives up its receive when the shared queue runs dry.
package soft
