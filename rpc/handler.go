package rpc

import (
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

// A Handler answers a call. Its context has the caller's deadline, and ends when the caller gives
// up, the connection ends, the server is closed or the handler returns.
//
// The server takes the reply's Body, also if there is an error. It may be the request's own. The
// reply's Metadata reaches the caller with an error too.
// A handler that calls its own server needs a second worker, and waits while there is none.
type Handler func(ctx context.Context, request *Request) (Message, error)

// A StreamHandler serves a stream, which ends when it returns. It has a goroutine of its own, and takes
// no worker. Its context is like a Handler's, and its request has no Header and no Body. The caller gets
// its results after the messages that it has sent, and its context lasts until those have left.
type StreamHandler func(ctx context.Context, request *Request, stream *Stream) (Metadata, error)

// A Request is a call as its handler sees it.
type Request struct {
	Method string
	// Header and Body are the caller's. The server releases Body when the handler returns, which
	// ends Header too. To keep them, keep Body.Retain().
	Header []byte
	Body   buffer.Buffer
	// Conn is the caller's connection: for Alloc, grants, its address and its TLS identity. Do not
	// send messages on it or receive them. Closing it cuts the caller off.
	Conn     *channel.Conn
	Metadata Metadata
}

// A method has one of the two kinds of handler.
type method struct {
	name   string
	call   Handler
	stream StreamHandler
	labels context.Context
	meter  meter
}

// A methodTable holds methods by name.
type methodTable map[string]*method

func (t methodTable) add(m *method) {
	if err := checkMethod(m.name); err != nil {
		panic(err)
	}
	if m.call == nil && m.stream == nil {
		panic(fmt.Errorf("rpc: the handler of method %q is nil", m.name))
	}
	if t[m.name] != nil {
		panic(fmt.Errorf("rpc: method %q has a handler already", m.name))
	}
	m.labels = labels("rpc-handler", "method", m.name)
	t[m.name] = m
}

// find returns the method that a request or an open names, or nil.
func (t methodTable) find(f *frame) *method {
	if len(f.method) > 0 {
		return t[string(f.method)]
	}
	return t[f.envelope.method]
}

func (t methodTable) stats() map[string]CallStats {
	stats := map[string]CallStats{}
	for name, m := range t {
		if m.meter.begun.Load() > 0 {
			stats[name] = m.meter.snapshot()
		}
	}
	return stats
}
