// Package wire is the channel's protocol, free of I/O: the greeting, the steps of the handshake,
// frames and credit. docs/protocol.md describes the formats. Integers are little-endian.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// Version is the newest version of the protocol, and MinVersion the oldest that is still spoken.
const (
	Version    = 1
	MinVersion = 1
)

// GreetingSize is that of HTTP/2's preface, and a greeting ends in a blank line, so that plain
// servers of either HTTP refuse it at once.
const GreetingSize = 24

// The two sides' magic bytes differ, so that an echo server does not pass for a peer.
const (
	ClientMagic = "\x89VERBENA"
	ServerMagic = "\x89verbena"

	greetingEnd = "\r\n\r\n"
)

var (
	// ErrNotVerbena means that the peer speaks another protocol.
	ErrNotVerbena = errors.New("the peer does not speak the Verbena protocol")
	// ErrProtocol means that the peer broke the protocol.
	ErrProtocol = errors.New("protocol violation by the peer")
)

// Violation returns an error that matches ErrProtocol.
func Violation(text string) error { return fmt.Errorf("%w: %s", ErrProtocol, text) }

// Mode holds the bits on which both sides must agree.
type Mode uint32

// The modes.
const (
	ModeStream Mode = 1 << iota
	ModeTLS
)

// A Greeting is the first thing that each side sends. The server sends its own whatever it makes
// of the client's, so both reach the same verdict and can name the cause.
type Greeting struct {
	MinVersion uint16
	MaxVersion uint16
	Mode       Mode
	// Features are optional: each is used if both sides have it. None is defined.
	Features uint32
}

// Append encodes the greeting after one of the two magics.
func (g Greeting) Append(dst []byte, magic string) []byte {
	dst = append(dst, magic...)
	dst = binary.LittleEndian.AppendUint16(dst, g.MinVersion)
	dst = binary.LittleEndian.AppendUint16(dst, g.MaxVersion)
	dst = binary.LittleEndian.AppendUint32(dst, uint32(g.Mode))
	dst = binary.LittleEndian.AppendUint32(dst, g.Features)
	return append(dst, greetingEnd...)
}

// MayBeGreeting reports whether a greeting could start with prefix.
func MayBeGreeting(prefix []byte, magic string) bool {
	n := min(len(prefix), len(magic))
	return string(prefix[:n]) == magic[:n]
}

// ParseGreeting decodes GreetingSize bytes.
func ParseGreeting(data []byte, magic string) (Greeting, error) {
	if len(data) != GreetingSize || !MayBeGreeting(data, magic) || string(data[20:]) != greetingEnd {
		return Greeting{}, fmt.Errorf("%w: it began with %q", ErrNotVerbena, data)
	}
	return Greeting{
		MinVersion: binary.LittleEndian.Uint16(data[8:]),
		MaxVersion: binary.LittleEndian.Uint16(data[10:]),
		Mode:       Mode(binary.LittleEndian.Uint32(data[12:])),
		Features:   binary.LittleEndian.Uint32(data[16:]),
	}, nil
}

// Agree says why a client and a server cannot go on.
func Agree(client, server Greeting) error {
	differ := client.Mode ^ server.Mode
	switch {
	case max(client.MinVersion, server.MinVersion) > min(client.MaxVersion, server.MaxVersion):
		return fmt.Errorf("no common protocol version: the client speaks %d to %d and the server %d to %d",
			client.MinVersion, client.MaxVersion, server.MinVersion, server.MaxVersion)
	case differ&client.Mode&ModeStream != 0:
		return errors.New("a stream client (DialContext) reached a message listener (Listen)")
	case differ&ModeStream != 0:
		return errors.New("a message client (Dial) reached a stream listener (ListenStream)")
	case differ&client.Mode&ModeTLS != 0:
		return errors.New("the client requires TLS and the server has none")
	case differ&ModeTLS != 0:
		return errors.New("the server requires TLS and the client has none")
	case differ != 0:
		return fmt.Errorf("unknown mode bits %#x", uint32(differ))
	}
	return nil
}
