package rpc

import (
	"fmt"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

const (
	// MaxMethodSize is the longest name of a method that a server of the first release accepts.
	MaxMethodSize = 48
	// MaxLongMethodSize is the longest name of a method.
	MaxLongMethodSize = 1024
	// MaxHeaderSize is the longest Header of a Message.
	MaxHeaderSize = channel.MaxHeaderSize - fixedSize - MaxMethodSize

	maxBody = channel.MaxMessageSize
)

// A Message is what a caller sends, a handler answers, or a stream carries. The zero Message is empty.
type Message struct {
	// Header is for a key or a few fields. It is copied when sent. One that was received is valid
	// until Body is released.
	Header []byte
	// Body is any buffer of the endpoint, of up to channel.MaxMessageSize bytes. Sending takes it.
	// In a message that was received it is never the zero Buffer, even if it is empty.
	Body buffer.Buffer
	// Metadata is for what does not fit Header. That of a handler's reply, or of a stream's message,
	// must not be changed afterwards.
	Metadata Metadata
}

func (m *Message) check() error {
	if err := checkSize("a header", len(m.Header), MaxHeaderSize); err != nil {
		return err
	}
	return m.Metadata.check()
}

func checkMethod(method string) error {
	switch {
	case method == "":
		return fmt.Errorf("%w: the name is empty, and must have from 1 to %d bytes", ErrUnknownMethod, MaxLongMethodSize)
	case len(method) > MaxLongMethodSize:
		return fmt.Errorf("rpc: %w: the method name %.48q... must have from 1 to %d bytes", channel.ErrTooLarge, method, MaxLongMethodSize)
	}
	return nil
}

func checkRequest(method string, request *Message) error {
	if err := checkMethod(method); err != nil {
		return err
	}
	return request.check()
}

func sizeOf(body buffer.Buffer) int {
	if body.IsZero() {
		return 0
	}
	return body.Len()
}

func release(body buffer.Buffer) {
	if !body.IsZero() {
		body.Release()
	}
}
