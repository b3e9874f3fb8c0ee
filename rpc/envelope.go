package rpc

import "encoding/binary"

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
)

func (e *envelope) empty() bool { return e.method == "" && e.details == "" && len(e.metadata) == 0 }

func (e *envelope) size() int { return len(e.method) + len(e.details) + e.metadata.Size() }

func (e *envelope) encodedSize() int {
	return 4*lengthSize + e.size() - len(e.metadata)*(fieldOverhead-2*lengthSize)
}

func (e *envelope) appendTo(p []byte) []byte {
	start := len(p)
	p = appendLength(p, len(e.metadata))
	p = appendString(appendString(p, e.method), e.details)
	for _, f := range e.metadata {
		p = appendString(appendString(p, f.Key), f.Value)
	}
	return appendLength(p, len(p)-start+lengthSize)
}

func appendLength(p []byte, n int) []byte    { return binary.LittleEndian.AppendUint32(p, uint32(n)) }
func appendString(p []byte, s string) []byte { return append(appendLength(p, len(s)), s...) }

// cutFrom parses the envelope at the end of a payload, and gives the length of the body before it.
func (e *envelope) cutFrom(payload []byte) (bodySize int, err error) {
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
		e.metadata[i] = Field{r.string(MaxMetadataSize), r.string(MaxMetadataSize)}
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

// length reads a count of things that follow, each of a byte or more.
func (r *envelopeReader) length(limit int) int {
	if len(r.rest) >= lengthSize {
		n := binary.LittleEndian.Uint32([]byte(r.rest[:lengthSize]))
		r.rest = r.rest[lengthSize:]
		if n <= uint32(min(limit, len(r.rest))) {
			return int(n)
		}
	}
	r.failed = true
	return 0
}

func (r *envelopeReader) string(limit int) string {
	n := r.length(limit)
	s := r.rest[:n]
	r.rest = r.rest[n:]
	return s
}
