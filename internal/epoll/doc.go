// Package epoll wraps epoll and eventfd, and lets a goroutine wait for a descriptor in Go's
// netpoller. On other systems than Linux its constructors return errors.ErrUnsupported.
package epoll

// Events is a set of conditions on a descriptor.
type Events uint32

// The conditions. Errors and hang-ups are reported whether or not they are asked for.
const (
	Readable   Events = 0x1
	Writable   Events = 0x4
	PeerClosed Events = 0x2000
	// OneShot reports once, and then nothing until the next Modify.
	OneShot Events = 1 << 30
	// Edge reports changes only, in place of every wait while the condition holds.
	Edge Events = 1 << 31
)

// Ready is one result of Set.Poll.
type Ready struct {
	Token  uint64
	Events Events
}

// MaxReady is the most results that one Set.Poll gives.
const MaxReady = 64
