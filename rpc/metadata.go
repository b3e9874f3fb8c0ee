package rpc

import (
	"fmt"

	"github.com/verbena-rdma/verbena/channel"
)

const (
	// MaxMetadataSize bounds the Size of a message's Metadata, and the length of an Error's Details.
	MaxMetadataSize = 64 << 10
	// fieldOverhead bounds the number of fields too, as in HTTP/2.
	fieldOverhead = 32
)

// Metadata says things about a message, such as who sends it and which trace it belongs to. Fields
// arrive in order, and a key may repeat. Metadata that was received is ordinary Go memory, and
// outlives the message's Body.
type Metadata []Field

// A Field is one entry of Metadata. Both strings may hold any bytes.
type Field struct{ Key, Value string }

// Get returns the first value of a key, or "" if there is none.
func (m Metadata) Get(key string) string {
	for _, f := range m {
		if f.Key == key {
			return f.Value
		}
	}
	return ""
}

// Size adds up the keys and values, and 32 bytes for each field.
func (m Metadata) Size() (n int) {
	for _, f := range m {
		n += len(f.Key) + len(f.Value) + fieldOverhead
	}
	return n
}

func (m Metadata) check() error { return checkSize("metadata", m.Size(), MaxMetadataSize) }

func checkSize(what string, size, limit int) error {
	if size > limit {
		return fmt.Errorf("rpc: %w: %s of %d bytes is over the limit of %d", channel.ErrTooLarge, what, size, limit)
	}
	return nil
}
