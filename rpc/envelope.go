package rpc

import (
	"encoding/binary"
	"math"
	"slices"
)

// An envelope holds what does not fit a header. It follows the body in a message's payload, so that
// the body keeps its alignment.
type envelope struct {
	method   string // unless the header has it
	details  string // of an Error
	metadata Metadata
}

const (
	lengthSize  = 4
	maxEnvelope = 4*lengthSize + MaxLongMethodSize + 2*MaxMetadataSize
	repeated    = 1 << 31 // in place of a key's length, marks an index into the history
)

// A history is the metadata of a slot's last request. Both ends keep it, so that a token which each call
// carries is sent once. A slot has one request at a time, so they need not agree on any order.
type history Metadata

// note is for a request that has been sent or received with an envelope of its own.
func (h *history) note(e *envelope) {
	const mostFields, mostBytes = 16, 4 << 10 // which bound what a peer can make us keep
	if e.size() <= mostBytes {
		*h = append((*h)[:0], e.metadata[:min(len(e.metadata), mostFields)]...)
	}
}

func (e *envelope) empty() bool { return e.method == "" && e.details == "" && len(e.metadata) == 0 }

func (e *envelope) size() int { return len(e.method) + len(e.details) + e.metadata.Size() }

// encodedSize is the length of what appendTo appends.
func (e *envelope) encodedSize(known history) int {
	n := 4*lengthSize + len(e.method) + len(e.details)
	for _, f := range e.metadata {
		n += lengthSize
		if !slices.Contains(known, f) {
			n += len(f.Key) + lengthSize + len(f.Value)
		}
	}
	return n
}

// appendTo gives a field that the receiver knows by its index alone.
func (e *envelope) appendTo(p []byte, known history) []byte {
	start := len(p)
	p = appendLength(p, len(e.metadata))
	p = appendString(appendString(p, e.method), e.details)
	for _, f := range e.metadata {
		if index := slices.Index(known, f); index >= 0 {
			p = binary.LittleEndian.AppendUint32(p, repeated|uint32(index))
		} else {
			p = appendString(appendString(p, f.Key), f.Value)
		}
	}
	return appendLength(p, len(p)-start+lengthSize)
}

func appendLength(p []byte, n int) []byte    { return binary.LittleEndian.AppendUint32(p, uint32(n)) }
func appendString(p []byte, s string) []byte { return append(appendLength(p, len(s)), s...) }

// cutFrom parses the envelope at the end of a payload, and gives the length of the body before it.
func (e *envelope) cutFrom(payload []byte, known history) (bodySize int, err error) {
	end := len(payload) - lengthSize
	if end < 0 {
		return 0, violation("its message has no envelope")
	}
	size := binary.LittleEndian.Uint32(payload[end:])
	if size < lengthSize || size > uint32(min(len(payload), maxEnvelope)) {
		return 0, violation("it claims an envelope of %d bytes in %d", size, len(payload))
	}
	bodySize = len(payload) - int(size)
	r := envelopeReader{rest: string(payload[bodySize:end])} // one allocation serves every string
	fields := r.length(MaxMetadataSize / fieldOverhead)
	*e = envelope{method: r.string(MaxLongMethodSize), details: r.string(MaxMetadataSize)}
	if fields > 0 {
		e.metadata = make(Metadata, fields)
	}
	for i := range e.metadata {
		e.metadata[i] = r.field(known)
	}
	if r.failed || r.rest != "" || e.metadata.Size() > MaxMetadataSize {
		return 0, violation("its envelope is malformed, or over a limit")
	}
	return bodySize, nil
}

// An envelopeReader gives zero values where it fails.
type envelopeReader struct {
	rest   string
	failed bool
}

func (r *envelopeReader) peek() uint32 {
	if len(r.rest) < lengthSize {
		return math.MaxUint32 // which is neither a length nor an index
	}
	return binary.LittleEndian.Uint32([]byte(r.rest[:lengthSize]))
}

// length reads a count of things that follow, each of a byte or more.
func (r *envelopeReader) length(limit int) int {
	n := r.peek()
	if int64(n) > int64(min(limit, len(r.rest)-lengthSize)) {
		r.failed = true
		return 0
	}
	r.rest = r.rest[lengthSize:]
	return int(n)
}

func (r *envelopeReader) field(known history) Field {
	if index := r.peek() - repeated; index < uint32(len(known)) {
		r.rest = r.rest[lengthSize:]
		return known[index]
	}
	return Field{r.string(MaxMetadataSize), r.string(MaxMetadataSize)}
}

func (r *envelopeReader) string(limit int) string {
	n := r.length(limit)
	s := r.rest[:n]
	r.rest = r.rest[n:]
	return s
}
