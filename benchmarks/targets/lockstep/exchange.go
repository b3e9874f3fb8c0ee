//go:build linux && amd64

package main

import (
	"context"

	"github.com/verbena-rdma/verbena/benchmarks/targets/lockstep/plan"
)

// exchange does this end's part for some messages. The client has the turn before and after.
func (e *end) exchange(ctx context.Context, messages int) error {
	switch {
	case e.RoundTrip && e.client:
		return e.ping(ctx, messages)
	case e.RoundTrip:
		return e.echo(ctx, messages)
	case e.client:
		return e.sendBursts(ctx, messages/plan.Burst)
	}
	return e.receiveBursts(ctx, messages/plan.Burst)
}

// yield lets the server have a turn.
func yield() error {
	if err := passTurn(); err != nil {
		return err
	}
	return awaitTurn()
}

// inTurns runs each of the server's turns.
func inTurns(turns int, take func(turn int) error) error {
	for turn := range turns {
		err := awaitTurn()
		if err == nil {
			err = take(turn)
		}
		if err == nil {
			err = passTurn()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (e *end) ping(ctx context.Context, messages int) error {
	for range messages {
		conn, number := e.nextConn(), e.number
		if err := e.send(ctx); err != nil {
			return err
		}
		if err := yield(); err != nil {
			return err
		}
		m, err := e.receive(ctx, conn, number)
		if err != nil {
			return err
		}
		m.Release()
	}
	return nil
}

func (e *end) echo(ctx context.Context, messages int) error {
	return inTurns(messages, func(int) error {
		conn := e.nextConn()
		m, err := e.receive(ctx, conn, e.number)
		if err != nil {
			return err
		}
		e.number++
		return conn.Send(ctx, m)
	})
}

// The receiver stays a burst behind, because a sender may hold messages back until it has polled.

func (e *end) sendBursts(ctx context.Context, bursts int) error {
	for turn := range bursts + 1 {
		for i := 0; i < plan.Burst && turn < bursts; i++ {
			if err := e.send(ctx); err != nil {
				return err
			}
		}
		if err := yield(); err != nil {
			return err
		}
		if err := discard(ctx, e.conns[0]); err != nil {
			return err
		}
	}
	return nil
}

func (e *end) receiveBursts(ctx context.Context, bursts int) error {
	var receipt [receiptSize]byte
	return inTurns(bursts+1, func(turn int) error {
		for i := 0; i < plan.Burst && turn > 0; i++ {
			m, err := e.receive(ctx, e.nextConn(), e.number)
			if err != nil {
				return err
			}
			if e.number++; e.number != e.marked { // which stays, so that nothing overwrites it
				m.Release()
			}
		}
		return e.conns[0].SendBytes(ctx, receipt[:])
	})
}

// passMarked takes a message with the marker from the client to the server, which keeps it. One
// way, it is the last of a burst.
func (e *end) passMarked(ctx context.Context) (original uintptr, err error) {
	switch {
	case !e.RoundTrip:
		e.marked = e.number + plan.Burst
		err = e.exchange(ctx, plan.Burst)
	case e.client:
		e.marked = e.number + 1
		if err = e.send(ctx); err == nil {
			err = yield()
		}
	default:
		err = inTurns(1, func(int) error {
			_, err := e.receive(ctx, e.nextConn(), e.number)
			return err
		})
	}
	return e.original, err
}
