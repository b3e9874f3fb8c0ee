// Package plan has what the runner of the targets and the lockstep program tell each other.
package plan

// The roles. The client sends, and in a round trip the server echoes.
const (
	Client = "client"
	Server = "server"
)

// Burst is how many one-way messages are sent in a turn. The receiver answers each burst with one
// short message, which makes the sender poll for its completions and credit.
const Burst = 32

// A Plan is the work of a pair.
type Plan struct {
	Transport string
	RoundTrip bool // or else one way
	Size      int  // at least 64
	Conns     int  // which the messages use in turn
	WarmUp    int  // messages, a multiple of Burst
	Messages  int  // likewise
	// Mark has one message with the marker follow the warm-up, in place of the counted ones.
	Mark bool
}

// An Outcome is what one end reports.
type Outcome struct {
	CCalls   int64   // during the counted messages
	Original uintptr // the address at which the client wrote the marker
}

// The marker lies in the first 64 bytes of a message, which the modelled NIC always carries.
const (
	MarkerOffset = 8
	MarkerSize   = 48
)

// WriteMarker computes the marker in place, so that it makes no other copy.
func WriteMarker(to []byte) {
	state := byte(0x5d)
	for i := range to[:MarkerSize] {
		state = state*77 + 41
		to[i] = state
	}
}
