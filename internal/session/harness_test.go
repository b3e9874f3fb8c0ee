//go:build linux

package session

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/noise"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/fake"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	window = 256 << 10
	linger = 5 * time.Second
)

var errCut = errors.New("the link was cut")

// A fixture is a session whose peer the test plays. It lives in a synctest bubble, and each of its
// methods returns once every goroutine has done what it can.
type fixture struct {
	*Session
	t        *testing.T
	link     *fake.Link
	returned uint32 // the credit that the peer's frames give back
	lost     []error
}

func (f *fixture) OpError(_ string, err error) error { return err }
func (f *fixture) Lost(cause error)                  { f.lost = append(f.lost, cause) }
func (f *fixture) Freed()                            {}

// newBudgets requires that they are whole again when the test ends.
func newBudgets(t *testing.T) *Budgets {
	budgets := new(Budgets)
	t.Cleanup(func() {
		growth, lazy := budgets.InUse()
		require.Zero(t, growth, "growth of windows")
		require.Zero(t, lazy, "bytes of lazy messages")
	})
	return budgets
}

// newFixture requires that the session gives all its memory back when the test ends.
func newFixture(t *testing.T, budgets *Budgets) *fixture {
	f := &fixture{t: t, link: &fake.Link{Memory: fake.NewMemory()}}
	attach := &wire.Attach{Nonce: make([]byte, wire.NonceSize)}
	f.Session = New(f.link.Parts(), Config{
		Window: window, PeerWindow: window, MaxMessage: wire.MaxMessage, PeerMaxMessage: wire.MaxMessage,
		PullAhead: true, Linger: linger, Ours: attach, Budgets: budgets, Owner: f,
	})
	f.link.Handler = f.Handler()
	f.Meet(attach)
	t.Cleanup(func() {
		f.BeginClose()
		f.end()
		require.Zero(t, f.link.Memory.Stats().Blocks, "blocks in use")
		require.NoError(t, f.link.Memory.Close())
	})
	return f
}

func withFixture(t *testing.T, test func(t *testing.T, f *fixture)) {
	synctest.Test(t, func(t *testing.T) { test(t, newFixture(t, newBudgets(t))) })
}

// end tears the link down, unless that has been done.
func (f *fixture) end() {
	select {
	case <-f.Done():
	default:
		f.link.End(errCut)
	}
	synctest.Wait()
}

func control(kind wire.Kind, flags wire.Flags, fields wire.Control) wire.Frame {
	return wire.Frame{Trailer: wire.Trailer{Kind: kind, Flags: flags}, Control: fields}
}

func data(seed, n int) wire.Frame {
	return wire.Frame{Trailer: wire.Trailer{Kind: wire.KindData}, Payload: noise.Bytes(seed, n)}
}

func announce(id uint32, flags wire.Flags, size int) wire.Frame {
	return control(wire.KindAnnounce, flags, wire.Control{ID: id, Length: uint64(size)})
}

// arrive hands frames to the session, each with the credit that has been returned.
func (f *fixture) arrive(frames ...wire.Frame) {
	for i := range frames {
		frames[i].Consumed = f.returned
	}
	f.deliver(frames)
}

func (f *fixture) deliver(frames []wire.Frame) {
	var arrivals []transport.Arrival
	for _, frame := range frames {
		arrivals = append(arrivals, f.link.Memory.Arrival(frame))
	}
	f.link.Handler.Receive(arrivals)
	synctest.Wait()
}

func (f *fixture) returnCredit(charge uint32) {
	f.returned += charge
	f.arrive(control(wire.KindCredit, 0, wire.Control{Length: window}))
}

func (f *fixture) acknowledge() {
	f.link.Acknowledge()
	synctest.Wait()
}

// sentKinds takes the frames that the session has sent.
func (f *fixture) sentKinds() (kinds []wire.Kind) {
	for _, frame := range f.link.Take() {
		kinds = append(kinds, frame.Kind)
	}
	return kinds
}

// start runs a call until it returns or blocks.
func start(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	synctest.Wait()
	return result
}

// outcome requires that a call has returned.
func outcome(t *testing.T, result <-chan error) error {
	t.Helper()
	synctest.Wait()
	require.NotEmpty(t, result, "the call is still blocked")
	return <-result
}

func (f *fixture) send(ctx context.Context, seed, n int) <-chan error {
	views := []mem.View{f.link.Memory.View(noise.Bytes(seed, n))}
	return start(func() error { return f.Sender.Send(ctx, nil, views) })
}

func (f *fixture) flush() <-chan error {
	return start(func() error { return f.Sender.Flush(f.t.Context()) })
}

// expect gives an error unless the next message is this one.
func (f *fixture) expect(seed, n int) <-chan error {
	return start(func() error {
		m, err := f.Receiver.Recv(f.t.Context())
		if err != nil {
			return err
		}
		defer m.Release()
		if len(m.Bytes()) != n || !noise.Matches(m.Bytes(), seed) {
			return errors.New("another message came")
		}
		return nil
	})
}

// askFor announces a lazy message, and has a reader ask for it.
func (f *fixture) askFor(id uint32, size int) {
	f.t.Helper()
	f.arrive(announce(id, wire.FlagLazy, size))
	_, ok, err := f.Receiver.TryRecv()
	require.NoError(f.t, err)
	require.False(f.t, ok)
	synctest.Wait()
}

// converse carries frames and reads between two sessions, until neither has any.
func converse(a, b *fixture) {
	for moved := true; moved; {
		moved = false
		for from, to := range map[*fixture]*fixture{a: b, b: a} {
			if frames := from.link.Take(); len(frames) > 0 {
				moved = true
				to.deliver(frames)
				from.acknowledge()
			}
			if from.link.Remote.Reads() > 0 {
				moved = true
				require.NoError(a.t, from.link.CompleteRead(&to.link.Remote))
				synctest.Wait()
			}
		}
	}
}
