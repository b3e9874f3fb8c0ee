package transport

// A Block is one range of a scattered read or write. Its offsets count from the operation's own addresses.
type Block struct{ Local, Remote, Len int }

// Slicing says how to cut a bulk transfer, so that it fills the link and a message can still get through.
type Slicing struct {
	// A slice has at most this many bytes and blocks.
	Bytes, Blocks int
	// InFlight is how many slices a connection keeps posted.
	InFlight int
}

// A message waits behind the slices that are in flight on its link, so these add up to 1 MiB.
const (
	sliceBytes     = 256 << 10
	slicesInFlight = 4
)

// SlicingFor leaves a quarter of a send queue of this depth to messages.
func SlicingFor(depth int) Slicing {
	slices := min(slicesInFlight, max(depth/2, 1))
	return Slicing{Bytes: sliceBytes, Blocks: max(depth*3/4/slices, 1), InFlight: slices}
}
