package wire

import "encoding/binary"

// A Route is the payload of a Grant or an Offer whose memory can be reached on more than the link that
// carried it. Each rail has a key of its own for that memory. The zero Route is no payload.
type Route struct {
	// Exposure names the memory, for asking a rail for its key. It is never 0.
	Exposure uint32
	// Rail is the one that the frame's Key is for.
	Rail uint32
	// Private says that the memory is reached through a rail's private protection domain.
	Private bool
	// Spread says that the memory is worth reaching on several rails at once.
	Spread bool
}

const routeSize = 9

// The bits of a route's last byte.
const (
	routePrivate = 1 << iota
	routeSpread
)

// Append encodes the route.
func (r Route) Append(dst []byte) []byte {
	if r.Exposure == 0 {
		return dst
	}
	dst = binary.LittleEndian.AppendUint32(dst, r.Exposure)
	dst = binary.LittleEndian.AppendUint32(dst, r.Rail)
	var bits byte
	if r.Private {
		bits |= routePrivate
	}
	if r.Spread {
		bits |= routeSpread
	}
	return append(dst, bits)
}

// ParseRoute decodes a payload, and gives the zero Route for one that is too short.
func ParseRoute(payload []byte) Route {
	if len(payload) < routeSize {
		return Route{}
	}
	return Route{binary.LittleEndian.Uint32(payload), binary.LittleEndian.Uint32(payload[4:]), payload[8]&routePrivate != 0, payload[8]&routeSpread != 0}
}
