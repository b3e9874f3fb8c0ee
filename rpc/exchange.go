package rpc

import (
	"errors"
	"time"
)

var errNoReply = errors.New("the connection ended")

// An exchange is a call on the client, which may have to try more than one session before it is sent.
type exchange struct {
	request      frame // its body is cleared once it has been sent
	reply        Message
	began, ended time.Duration
}

// begin says whether the request may be sent. The caller calls end either way.
func (x *exchange) begin(m *meter, method string, request *Message) error {
	x.began = clock()
	m.begin()
	f := &x.request
	f.kind, f.flags, f.user, f.body = kindRequest, flagExtended, request.Header, request.Body
	f.envelope.method, f.envelope.metadata = method, request.Metadata
	return checkRequest(method, request)
}

// take takes the body of the frame that has answered the request, and returns the call's error.
func (x *exchange) take(reply *frame, arrived time.Duration) error {
	if reply.body.IsZero() {
		return errNoReply
	}
	x.ended, x.reply.Metadata = arrived, reply.envelope.metadata
	if reply.status != statusOK {
		defer reply.body.Release()
		return replyError(reply, x.request.envelope.method, reply.body.Bytes())
	}
	x.reply.Header, x.reply.Body = reply.user, reply.body
	return nil
}

func (x *exchange) end(m *meter, err error) {
	release(x.request.body)
	if x.ended == 0 {
		x.ended = clock()
	}
	m.end(x.ended-x.began, err)
}
