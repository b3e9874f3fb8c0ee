package handshake

import (
	"github.com/verbena-rdma/verbena/internal/wire"
)

// runNative makes an attempt on a transport that needs no queue pair, and so no probe.
//
// On tcp the handshake has shown that the socket works, so the proposal is all that is said. On shm the
// client has passed its memory before it asks to join that, and the server's answer is the outcome.
func runNative(c *conversation, backend Backend, path Path) (NativeAttempt, error) {
	switch {
	case path.Transport == wire.TCP:
		attempt, err := backend.PrepareNative(path, nil)
		if err == nil {
			err = c.flush()
		}
		if c.broken = err; err != nil && attempt != nil { // the peer expects no word of a failure
			attempt.Discard(err)
		}
		return attempt, err
	case c.role == client:
		return askToJoin(c, backend, path)
	}
	return answerJoin(c, backend, path)
}

// askToJoin reports its own failure without waiting for an answer, so trying a server that turns out to be
// elsewhere costs no round trip.
func askToJoin(c *conversation, backend Backend, path Path) (NativeAttempt, error) {
	attempt, err := backend.PrepareNative(path, nil)
	if err != nil {
		c.broken = c.queue(wire.Step{Failure: wire.Reason(err.Error())})
		return nil, err
	}
	if _, err := c.exchange(wire.Step{Join: attempt.Join()}, nil); err != nil {
		attempt.Discard(err)
		return nil, err
	}
	return attempt, nil
}

func answerJoin(c *conversation, backend Backend, path Path) (NativeAttempt, error) {
	theirs, err := c.read()
	switch {
	case err != nil:
		c.broken = err
		return nil, err
	case theirs.Failure != "":
		return nil, peerSays(theirs.Failure)
	case theirs.Join == nil:
		c.broken = wire.Violation("its handshake names no shared memory")
		return nil, c.broken
	}
	attempt, err := backend.PrepareNative(path, theirs.Join)
	if err != nil {
		c.broken = c.write(wire.Step{Failure: wire.Reason(err.Error())})
		return nil, err
	}
	if c.broken = c.write(wire.Step{}); c.broken != nil {
		attempt.Discard(c.broken)
		return nil, c.broken
	}
	return attempt, nil
}
