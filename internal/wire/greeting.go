// Package wire is the channel's protocol, free of I/O: the greeting, the steps of the handshake,
// frames and credit. docs/protocol.md describes the formats. Integers are little-endian.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// A Version is a version of the protocol.
type Version uint16

// The versions that are spoken.
const (
	// Version1 has each side work out the attempts from the two hellos.
	Version1 Version = 1
	// Version2 has each hello list what it offers, and the client name each attempt.
	Version2 Version = 2

	MinVersion = Version1
	MaxVersion = Version2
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
	// ErrFullPacketsLost means that a path passed the short probe and not the full one.
	ErrFullPacketsLost = errors.New("short packets pass and full ones are lost, so the path's MTU may be lower than the ports'")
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
	MinVersion Version
	MaxVersion Version
	Mode       Mode
	// Reserved is sent as zero and ignored. Optional features are named in the Hello.
	Reserved uint32
}

// Append encodes the greeting after one of the two magics.
func (g Greeting) Append(dst []byte, magic string) []byte {
	dst = append(dst, magic...)
	dst = binary.LittleEndian.AppendUint16(dst, uint16(g.MinVersion))
	dst = binary.LittleEndian.AppendUint16(dst, uint16(g.MaxVersion))
	dst = binary.LittleEndian.AppendUint32(dst, uint32(g.Mode))
	dst = binary.LittleEndian.AppendUint32(dst, g.Reserved)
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
		MinVersion: Version(binary.LittleEndian.Uint16(data[8:])),
		MaxVersion: Version(binary.LittleEndian.Uint16(data[10:])),
		Mode:       Mode(binary.LittleEndian.Uint32(data[12:])),
		Reserved:   binary.LittleEndian.Uint32(data[16:]),
	}, nil
}

// ErrMismatch is matched by the errors of Agree.
var ErrMismatch = errors.New("the two ends do not match")

// Agree returns the newest version that a client and a server both speak, or says why they cannot
// go on.
func Agree(client, server Greeting) (Version, error) {
	version := min(client.MaxVersion, server.MaxVersion)
	if version < max(client.MinVersion, server.MinVersion) {
		return 0, fmt.Errorf("%w: no common protocol version: the client speaks %d to %d and the server %d to %d",
			ErrMismatch, client.MinVersion, client.MaxVersion, server.MinVersion, server.MaxVersion)
	}
	if err := compareModes(client.Mode, server.Mode); err != nil {
		return 0, fmt.Errorf("%w: %w", ErrMismatch, err)
	}
	return version, nil
}

func compareModes(client, server Mode) error {
	differ := client ^ server
	switch {
	case differ&client&ModeStream != 0:
		return errors.New("a stream client (DialContext) reached a message listener (Listen)")
	case differ&ModeStream != 0:
		return errors.New("a message client (Dial) reached a stream listener (ListenStream)")
	case differ&client&ModeTLS != 0:
		return errors.New("the client requires TLS and the server has none")
	case differ&ModeTLS != 0:
		return errors.New("the server requires TLS and the client has none")
	case differ != 0:
		return fmt.Errorf("unknown mode bits %#x", uint32(differ))
	}
	return nil
}
