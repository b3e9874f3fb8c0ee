//go:build linux

package rpc_test

import (
	"context"
	"errors"
	"hash/crc32"
	"io"
	"net"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func echoStream(_ context.Context, r *rpc.Request, stream *rpc.Stream) (rpc.Metadata, error) {
	for {
		m, err := stream.Recv()
		if err == nil {
			err = stream.Send(m)
		}
		if errors.Is(err, io.EOF) {
			return r.Metadata, nil
		} else if err != nil {
			return nil, err
		}
	}
}

func (s *service) open(client *rpc.Client, method string) *rpc.ClientStream {
	s.t.Helper()
	stream, err := client.Open(s.ctx, method, nil)
	require.NoError(s.t, err)
	return stream
}

// noise returns a message whose header is its body's checksum.
func (s *service) noise(client *rpc.Client, seed, size int) rpc.Message {
	body, err := client.Alloc(s.ctx, size)
	if !assert.NoError(s.t, err) {
		return rpc.Message{}
	}
	fill(body.Bytes(), seed)
	return rpc.Message{Header: []byte(checksum(body.Bytes())), Body: body, Metadata: rpc.Metadata{{Key: "seed", Value: strconv.Itoa(seed)}}}
}

func checksum(data []byte) string { return strconv.Itoa(int(crc32.ChecksumIEEE(data))) }

func (s *service) requireNoise(stream *rpc.ClientStream, seed, size int) {
	s.t.Helper()
	m, err := stream.Recv()
	require.NoError(s.t, err)
	defer m.Body.Release()
	require.Equal(s.t, []any{strconv.Itoa(seed), size, string(m.Header)}, []any{m.Metadata.Get("seed"), m.Body.Len(), checksum(m.Body.Bytes())})
}

func (s *service) requireStreamEcho(client *rpc.Client, stream *rpc.ClientStream, size int) {
	s.t.Helper()
	require.NoError(s.t, stream.Send(s.noise(client, 1, size)))
	s.requireNoise(stream, 1, size)
}

func TestStreamsCarryMessagesOfEverySizeInOrder(t *testing.T) {
	sizes := []int{0, 1, 300, 40 << 10, 64, 380 << 10, 380 << 10, 5, rpc.StreamWindow, 1<<20 + 1, 7}
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		client := s.client()
		var senders sync.WaitGroup
		defer senders.Wait()
		streams := make([]*rpc.ClientStream, 2)
		for n := range streams {
			stream, err := client.Open(s.ctx, "echo", rpc.Metadata{{Key: "n", Value: strconv.Itoa(n)}})
			require.NoError(t, err)
			defer stream.Close()
			streams[n] = stream
			senders.Go(func() {
				for i, size := range sizes {
					assert.NoError(t, stream.Send(s.noise(client, 100*n+i, size)))
				}
				stream.CloseSend()
				stream.CloseSend()
				assert.ErrorIs(t, stream.Send(s.noise(client, 0, 1)), syscall.EPIPE)
			})
		}
		for n, stream := range streams {
			for i, size := range sizes {
				s.requireNoise(stream, 100*n+i, size)
			}
			_, err := stream.Recv()
			assert.Equal(t, io.EOF, err)
			trailer, err := stream.Wait()
			require.NoError(t, err)
			assert.Equal(t, strconv.Itoa(n), trailer.Get("n"))
		}
	})
}

func TestAHandlerHalfClosesAndGoesOnReceiving(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		s.HandleStream("listen", func(_ context.Context, _ *rpc.Request, stream *rpc.Stream) (rpc.Metadata, error) {
			stream.CloseSend()
			m, err := stream.Recv()
			if err == nil {
				m.Body.Release()
			}
			return m.Metadata, err
		})
		client := s.client()
		stream := s.open(client, "listen")
		_, err := stream.Recv()
		require.Equal(t, io.EOF, err)
		require.NoError(t, stream.Send(s.noise(client, 7, 10)))
		trailer, err := stream.Wait()
		require.NoError(t, err)
		assert.Equal(t, "7", trailer.Get("seed"))
		assert.Equal(t, io.EOF, stream.Send(s.noise(client, 8, 10)))
	})
}

func TestBothEndsMaySendALongMessageBeforeTheyReceive(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		client := s.client()
		stream := s.open(client, "echo")
		for i := range 2 {
			require.NoError(t, stream.Send(s.noise(client, i, 600<<10)))
		}
		stream.CloseSend()
		for i := range 2 {
			s.requireNoise(stream, i, 600<<10)
		}
		_, err := stream.Recv()
		assert.Equal(t, io.EOF, err)
	})
}

func TestAHandlersReturnStopsAnUploadEvenIfItsLastMessageWaits(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		client, late := s.client(), make(chan error, 1)
		s.HandleStream("refuse", func(_ context.Context, _ *rpc.Request, stream *rpc.Stream) (rpc.Metadata, error) {
			go func() {
				m, err := stream.Recv()
				for ; err == nil; m, err = stream.Recv() {
					m.Body.Release()
				}
				late <- err
			}()
			return nil, stream.Send(s.noise(client, 1, 400<<10))
		})
		stream := s.open(client, "refuse")
		var err error
		for err == nil {
			err = stream.Send(s.noise(client, 2, 16<<10))
		}
		assert.Equal(t, io.EOF, err)
		assert.Equal(t, context.Canceled, await(t, late), "the upload was not whole")
		s.requireNoise(stream, 1, 400<<10)
		_, err = stream.Wait()
		assert.NoError(t, err)
	})
}

func TestAStreamThatIsNotReadStallsOnlyItself(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		for size, accepted := range map[int]int{0: 1024 + 1, 63<<10 + 512: 8 + 1, 2 << 20: 1} {
			s := start(t, m, &rpc.ServerConfig{Workers: 1})
			sent, stalled := make(chan int, 1), make(chan struct{})
			s.HandleStream("flood", func(ctx context.Context, r *rpc.Request, stream *rpc.Stream) (rpc.Metadata, error) {
				for n := 0; ; n++ {
					if n == accepted {
						close(stalled)
					}
					body, err := r.Conn.Alloc(context.WithoutCancel(ctx), size)
					if err == nil {
						err = stream.Send(rpc.Message{Body: body})
					}
					if err != nil {
						sent <- n
						return nil, err
					}
				}
			})
			client := s.client()
			flooded := s.open(client, "flood")
			await(t, stalled)
			other := s.open(client, "echo")
			for range 3 {
				s.requireEcho(client)
				s.requireStreamEcho(client, other, 10)
			}
			assert.Less(t, s.callers.Stats().BytesReceived, uint64(rpc.StreamWindow))
			flooded.Close()
			assert.Equal(t, accepted, await(t, sent))
		}
	})
}

func TestIdleStreamsHoldNoWorkerAndAreLimited(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{Workers: 1, MaxCalls: 1, MaxStreams: 20})
		client := s.client()
		var first *held
		for range 20 {
			s.open(client, "hold")
			first = await(t, s.held)
		}
		s.requireEcho(client)
		assert.Equal(t, 20, s.Stats().Streams["hold"].InFlight)
		_, err := client.Open(briefly(t), "echo", nil)
		require.Equal(t, context.DeadlineExceeded, err)
		close(first.free)
		s.requireStreamEcho(client, s.open(client, "echo"), 10)
	})
}

func TestEveryEndOfAStreamReachesBothSidesAndFreesItsMessages(t *testing.T) {
	type running struct {
		*service
		client *rpc.Client
		stream *rpc.ClientStream
		cancel func()
	}
	ends := map[string]struct {
		end  func(running)
		want error
	}{
		"cancel":       {func(r running) { r.cancel() }, context.Canceled},
		"close":        {func(r running) { r.stream.Close() }, context.Canceled},
		"close client": {func(r running) { _ = r.client.Close() }, net.ErrClosed},
		"close server": {func(r running) { _ = r.Close() }, syscall.ECONNRESET},
	}
	eachTransport(t, func(t *testing.T, m medium) {
		for name, c := range ends {
			s := start(t, m, nil)
			s.HandleStream("talk", func(ctx context.Context, r *rpc.Request, stream *rpc.Stream) (rpc.Metadata, error) {
				assert.NoError(t, stream.Send(rpc.Message{}))
				_, err := s.hold(ctx, r)
				_, recvErr := stream.Recv()
				assert.Equal(t, []error{err, err}, []error{recvErr, stream.Send(rpc.Message{})}, name)
				return nil, err
			})
			client := s.client()
			ctx, cancel := context.WithCancel(s.ctx)
			defer cancel()
			stream, err := client.Open(ctx, "talk", nil)
			require.NoError(t, err)
			require.NoError(t, stream.Send(s.noise(client, 1, 5000)))
			require.NoError(t, stream.Send(s.noise(client, 2, 1<<20)))
			blocked, last := make(chan error, 1), s.noise(client, 3, 5000)
			go func() { blocked <- stream.Send(last) }()
			h := await(t, s.held)
			c.end(running{s, client, stream, cancel})
			assert.Equal(t, context.Canceled, await(t, h.ended), name)
			assert.Error(t, await(t, blocked), name)
			_, err = stream.Wait()
			assert.ErrorIs(t, err, c.want, name)
		}
	})
}

func TestAStreamsDeadlineReachesItsHandler(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		client := s.client()
		s.requireEcho(client)
		stream, err := client.Open(promising{s.ctx, time.Now().Add(20 * time.Millisecond)}, "hold", nil)
		require.NoError(t, err)
		_, err = stream.Recv()
		assert.Equal(t, context.DeadlineExceeded, err)
		assert.Equal(t, context.DeadlineExceeded, await(t, await(t, s.held).ended))
	})
}

func TestAStreamThatGoesWrongFailsAlone(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		config := m.config(channel.Config{MaxMessageSize: 2000})
		s := startOn(t, verbenatest.Open(t, config), verbenatest.Open(t, config), "127.0.0.1:0", nil)
		s.HandleStream("panic", func(context.Context, *rpc.Request, *rpc.Stream) (rpc.Metadata, error) { panic("oh") })
		s.HandleStream("goexit", func(context.Context, *rpc.Request, *rpc.Stream) (rpc.Metadata, error) {
			runtime.Goexit()
			return nil, nil
		})
		s.HandleStream("long", func(ctx context.Context, r *rpc.Request, stream *rpc.Stream) (rpc.Metadata, error) {
			body, err := r.Conn.Alloc(ctx, 1<<20)
			return nil, errors.Join(err, stream.Send(rpc.Message{Body: body}))
		})
		client := s.client()
		bystander := s.open(client, "echo")
		for method, want := range map[string]error{"panic": rpc.ErrPanic, "goexit": rpc.ErrPanic, "absent": rpc.ErrUnknownMethod, "long": channel.ErrTooLarge} {
			stream := s.open(client, method)
			_ = stream.Send(s.noise(client, 1, 100))
			_, err := stream.Recv()
			assert.ErrorIs(t, err, want, method)
		}
		for range 100 { // which would use up credit that was not taken back
			require.ErrorIs(t, bystander.Send(s.noise(client, 1, 10<<10)), channel.ErrTooLarge)
		}
		late := s.open(client, "echo")
		require.NoError(t, late.Send(s.noise(client, 1, 1<<20)), "it waits for a reader")
		_, err := late.Recv()
		assert.ErrorIs(t, err, channel.ErrTooLarge)
		s.requireStreamEcho(client, bystander, 10)
	})
}

func TestShutdownWaitsForStreamsAndTheirMessagesOutliveIt(t *testing.T) {
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, nil)
		client := s.client()
		session, err := client.Session(s.ctx)
		require.NoError(t, err)
		stream := s.open(client, "echo")
		shutdown := make(chan error, 1)
		go func() { shutdown <- s.Shutdown(s.ctx) }()
		await(t, session.Retired())
		_, err = session.Open(s.ctx, "echo", nil)
		require.ErrorIs(t, err, rpc.ErrUnavailable)
		require.NoError(t, stream.Send(rpc.Message{Header: []byte(checksum(nil)), Metadata: rpc.Metadata{{Key: "seed", Value: "1"}}}))
		assert.Empty(t, shutdown)
		stream.CloseSend()
		require.NoError(t, await(t, shutdown))
		s.requireNoise(stream, 1, 0)
		_, err = stream.Recv()
		assert.Equal(t, io.EOF, err)
	})
}
