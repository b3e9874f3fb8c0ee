package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"sync"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

// callers is how many goroutines share a connection of package rpc.
const callers = 3

// newEchoServer echoes calls and streams. It allows fewer of each than there are callers, so that they wait too.
func newEchoServer() (*rpc.Server, error) {
	server, err := rpc.NewServer(&rpc.ServerConfig{MaxCalls: callers - 1, MaxStreams: callers - 1, MaxBytes: 1 << 20})
	if err != nil {
		return nil, err
	}
	server.Handle("echo", func(_ context.Context, r *rpc.Request) (rpc.Message, error) {
		return rpc.Message{Header: r.Header, Body: r.Body, Metadata: r.Metadata}, nil
	})
	server.HandleStream("echo", func(_ context.Context, _ *rpc.Request, stream *rpc.Stream) (_ rpc.Metadata, err error) {
		for err == nil {
			var m rpc.Message
			if m, err = stream.Recv(); err == nil {
				err = stream.Send(m)
			}
		}
		if errors.Is(err, io.EOF) {
			err = nil
		}
		return nil, err
	})
	return server, nil
}

// tradeCalls checks that calls and the messages of streams come back, while others are given up.
func (s *session) tradeCalls() error {
	client := rpc.NewClient(s.ep, s.peer.Calls)
	defer client.Close()
	var pinned *rpc.Session
	_, err := dial(s, func() (_ *channel.Conn, err error) {
		if pinned, err = client.Session(context.Background()); err != nil {
			return nil, err
		}
		return pinned.Conn(), nil
	})
	if err != nil {
		return err
	}
	var running sync.WaitGroup
	failures := make([]error, callers)
	for i := range failures {
		own := *s
		own.random = fork(s.random)
		c := caller{&own, pinned}
		running.Go(func() {
			for first := true; failures[i] == nil && (first || c.goesOn()); first = false {
				_, failures[i] = c.impatiently(c.random, pick(c.random, c.call, c.call, c.stream))
			}
		})
	}
	running.Wait()
	return errors.Join(failures...)
}

// A caller has a copy of its session, with a random of its own.
type caller struct {
	*session
	pinned *rpc.Session
}

// A plan is a message before it is made. Offset is where its bytes start in the noise.
type plan struct{ offset, size int }

func (c caller) plan() plan { return plan{c.random.IntN(1 << 20), c.size()} }

func (p plan) metadata() rpc.Metadata {
	if p.offset%3 == 0 {
		return nil
	}
	return rpc.Metadata{{Key: "token", Value: string(noise()[:p.offset%3*300])}, {Key: "offset", Value: strconv.Itoa(p.offset)}}
}

func (p plan) header() []byte { return noise()[p.offset%1000:][:p.offset%(rpc.MaxHeaderSize+1)] }

func (c caller) message(ctx context.Context, p plan) (rpc.Message, error) {
	c.pace(p.size)
	body, err := c.pinned.Conn().Alloc(ctx, p.size)
	if err == nil {
		fill(body.Bytes(), p.offset)
	}
	return rpc.Message{Header: p.header(), Body: body, Metadata: p.metadata()}, err
}

// verify releases the echo.
func (c caller) verify(p plan, echo rpc.Message) error {
	defer echo.Body.Release()
	if !slices.Equal(echo.Metadata, p.metadata()) {
		return fmt.Errorf("%w: in the metadata of the message from offset %d", errCorrupt, p.offset)
	}
	want := make([]byte, p.size)
	fill(want, p.offset)
	c.progress(counts{Messages: 1, Bytes: int64(p.size)})
	return checksumOf(p.header(), want).verify(checksumOf(echo.Header, echo.Body.Bytes()))
}

func (c caller) call(ctx context.Context) error {
	p := c.plan()
	m, err := c.message(ctx, p)
	if err == nil {
		m, err = c.pinned.Call(ctx, "echo", m)
	}
	if err != nil {
		return err
	}
	c.count(counts{Calls: 1})
	return c.verify(p, m)
}

func (c caller) stream(ctx context.Context) error {
	plans := make([]plan, c.random.IntN(1<<c.random.IntN(8)))
	for i := range plans {
		plans[i] = c.plan()
	}
	stream, err := c.pinned.Open(ctx, "echo", nil)
	if err != nil {
		return err
	}
	var sender sync.WaitGroup
	defer sender.Wait()
	defer stream.Close()
	sender.Go(func() {
		for _, p := range plans {
			if m, err := c.message(ctx, p); err != nil || stream.Send(m) != nil {
				return // Recv says why
			}
		}
		stream.CloseSend()
	})
	for received := 0; ; received++ {
		m, err := stream.Recv()
		switch {
		case err == nil && received < len(plans):
			if err := c.verify(plans[received], m); err != nil {
				return err
			}
		case errors.Is(err, io.EOF) && received == len(plans):
			c.progress(counts{CallStreams: 1})
			return nil
		case err == nil || errors.Is(err, io.EOF):
			return fmt.Errorf("%w: a stream of %d messages gave %v after %d", errCorrupt, len(plans), err, received) //nolint:errorlint // it may be nil
		default:
			return err
		}
	}
}
