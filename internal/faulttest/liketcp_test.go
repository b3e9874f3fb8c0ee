//go:build linux

//verbena:rdma TestAnyScriptRuns

package faulttest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/noise"
)

// unbuffered is the most that a script leaves unread, so that no write waits for a later step.
const unbuffered = 32 << 10

// A streamEnd is one end of a connection, and what the script has done to it.
type streamEnd struct {
	halfCloser
	peer                            *streamEnd
	closed, writeClosed, readClosed bool
	unread                          []byte // what the peer has written
	writes                          int
}

type halfCloser interface {
	net.Conn
	CloseRead() error
	CloseWrite() error
}

// A streamStep is one line of a script.
type streamStep struct {
	Action   string
	AtServer bool
	Size     int
}

// streamActions each return what a program could observe. None depends on how fast bytes travel.
var streamActions = map[string]func(e *streamEnd, size int) string{
	"write":       (*streamEnd).write,
	"write more":  (*streamEnd).write,
	"read":        (*streamEnd).read,
	"read more":   (*streamEnd).read,
	"fill":        (*streamEnd).fill,
	"await bytes": (*streamEnd).awaitBytes,
	"pause":       func(*streamEnd, int) string { time.Sleep(time.Millisecond); return "" },
	"read late": func(e *streamEnd, size int) string {
		return e.with(e.SetReadDeadline, -time.Second, func() string { return describe(e.Read(make([]byte, size))) })
	},
	"write late": func(e *streamEnd, size int) string {
		return e.with(e.SetWriteDeadline, -time.Second, func() string { return describe(e.Write(make([]byte, size))) })
	},
	"interrupt by deadline": func(e *streamEnd, _ int) string {
		return e.duringRead(func() string { return kindOf(e.SetDeadline(time.Now())) }) + kindOf(e.SetDeadline(time.Time{}))
	},
	"close":                func(e *streamEnd, _ int) string { return e.duringRead(e.close) },
	"close the peer":       func(e *streamEnd, _ int) string { return e.duringRead(e.peer.close) },
	"close write":          func(e *streamEnd, _ int) string { return e.closeWrite() },
	"close the peer write": func(e *streamEnd, _ int) string { return e.duringRead(e.peer.closeWrite) },
	"close read": func(e *streamEnd, _ int) string {
		return e.duringRead(func() string { e.readClosed = true; return e.afterHalfClose(e.CloseRead()) })
	},
}

// kindOf gives all that a program may test an error for.
func kindOf(err error) string {
	if err == nil || err == io.EOF { //nolint:errorlint // it must not be wrapped
		return fmt.Sprint(err)
	}
	var kinds []string
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // as older programs do
		kinds = append(kinds, op.Op, fmt.Sprint("timeout=", op.Timeout()))
	}
	for _, kind := range []error{os.ErrDeadlineExceeded, net.ErrClosed, syscall.EPIPE, syscall.ECONNRESET, io.EOF} {
		if errors.Is(err, kind) {
			kinds = append(kinds, kind.Error())
		}
	}
	return fmt.Sprint(kinds)
}

func describe(n int, err error) string { return fmt.Sprint(n, " ", kindOf(err)) }

func (e *streamEnd) with(set func(time.Time) error, wait time.Duration, call func() string) string {
	return fmt.Sprint(kindOf(set(time.Now().Add(wait))), ", ", call(), ", ", kindOf(set(time.Time{})))
}

// abandoned reports whether the peer closed with input unread, which only TCP answers with a reset.
func (e *streamEnd) abandoned() bool { return e.peer.closed && len(e.peer.unread) > 0 }

func (e *streamEnd) write(size int) string {
	e.writes++
	data := noise.Bytes(e.writes, size)
	switch peer := e.peer; {
	case e.closed || e.writeClosed && !e.abandoned():
		return describe(e.Write(data))
	case peer.closed: // it takes a moment to learn of that
		err := repeat(func() error { return errorOf(e.Write([]byte{0})) })
		if e.abandoned() && errors.Is(err, syscall.ECONNRESET) {
			err = &net.OpError{Op: "write", Err: syscall.EPIPE}
		}
		return kindOf(err)
	case peer.readClosed && peer.writeClosed:
		return "" // only TCP answers with a reset
	case len(peer.unread)+size <= unbuffered:
		peer.unread = append(peer.unread, data...)
		return describe(e.Write(data))
	case peer.readClosed:
		return ""
	default:
		peer.unread = append(peer.unread, data...)
		written := make(chan string)
		go func() { written <- describe(e.Write(data)) }()
		return peer.take(len(peer.unread)) + ", " + <-written
	}
}

// fill writes until a deadline passes, and has the peer read exactly what was accepted.
func (e *streamEnd) fill(int) string {
	if e.closed || e.writeClosed || e.peer.closed || e.peer.readClosed {
		return ""
	}
	data := noise.Bytes(e.writes, 300_000)
	return e.with(e.SetWriteDeadline, 2*time.Millisecond, func() string {
		return kindOf(repeat(func() error {
			n, err := e.Write(data)
			e.peer.unread = append(e.peer.unread, data[:n]...)
			return err
		}))
	}) + e.peer.take(len(e.peer.unread))
}

// take reads n of the bytes that the peer has written.
func (e *streamEnd) take(n int) string {
	got := make([]byte, n)
	_, err := io.ReadFull(e, got)
	right := bytes.Equal(got, e.unread[:n])
	e.unread = e.unread[n:]
	return fmt.Sprint("right bytes: ", right, ", ", kindOf(err))
}

func (e *streamEnd) wouldWait() bool {
	return !e.closed && !e.readClosed && len(e.unread) == 0 && !e.peer.closed && !e.peer.writeClosed
}

func (e *streamEnd) read(size int) string {
	switch {
	case e.closed || size == 0:
	case e.readClosed && len(e.unread) > 0:
		return "" // it depends on whether they have arrived
	case len(e.unread) > 0:
		return e.take(min(size, len(e.unread)))
	case e.wouldWait():
		return e.with(e.SetReadDeadline, time.Millisecond, func() string { return describe(e.Read(make([]byte, size))) })
	}
	return e.readOnce(size)
}

func (e *streamEnd) readOnce(size int) string {
	n, err := e.Read(make([]byte, size))
	if errors.Is(err, syscall.ECONNRESET) && e.abandoned() {
		err = io.EOF
	}
	return describe(n, err)
}

// duringRead does something that ends a Read, if one would wait now. It may come just before that Read.
func (e *streamEnd) duringRead(do func() string) string {
	if !e.wouldWait() {
		return do()
	}
	read := async(func() error { return errorOf(e.Read(make([]byte, 1))) })
	time.Sleep(100 * time.Microsecond)
	done, err := do(), <-read
	if errors.Is(err, syscall.ECONNRESET) && e.abandoned() {
		err = io.EOF
	}
	return done + ", " + kindOf(err)
}

func (e *streamEnd) awaitBytes(int) string {
	if !e.wouldWait() {
		return ""
	}
	return e.duringRead(func() string { return describe(e.peer.Write([]byte{1})) })
}

func (e *streamEnd) close() string {
	e.closed = true
	return kindOf(e.Close())
}

func (e *streamEnd) closeWrite() string {
	e.writeClosed = true
	return e.afterHalfClose(e.CloseWrite())
}

// afterHalfClose overlooks that the kernel refuses one once it has forgotten the connection.
func (e *streamEnd) afterHalfClose(err error) string {
	if errors.Is(err, syscall.ENOTCONN) {
		err = nil
	}
	return kindOf(err)
}

func runScript(t *rapid.T, from network, ln net.Listener, script []streamStep) (transcript []string) {
	dialled, err := from.dial(bounded(t), "tcp", ln.Addr().String())
	require.NoError(t, err)
	defer abort(dialled)
	accepted, err := ln.Accept()
	require.NoError(t, err)
	defer abort(accepted)
	defer time.AfterFunc(hang, func() { abort(dialled); abort(accepted) }).Stop()

	client, server := &streamEnd{halfCloser: dialled.(halfCloser)}, &streamEnd{halfCloser: accepted.(halfCloser)}
	client.peer, server.peer = server, client
	for _, step := range script {
		end := map[bool]*streamEnd{false: client, true: server}[step.AtServer]
		transcript = append(transcript, fmt.Sprintf("%+v: %s", step, streamActions[step.Action](end, step.Size)))
	}
	return transcript
}

// The differences that the actions overlook are listed in docs/migrating.md.
func TestAnyScriptRunsOnAStreamAsOnTCP(t *testing.T) {
	actions := slices.Sorted(maps.Keys(streamActions))
	gentle := slices.DeleteFunc(slices.Clone(actions), func(name string) bool { return strings.HasPrefix(name, "close") })
	steps := func(actions []string, most int) *rapid.Generator[[]streamStep] {
		return rapid.SliceOfN(rapid.Custom(func(t *rapid.T) streamStep {
			return streamStep{
				rapid.SampledFrom(actions).Draw(t, "action"), rapid.Bool().Draw(t, "at the server"),
				rapid.SampledFrom([]int{1, 0, 100, 4096, 4097, 20_000, 70_000, 600_000}).Draw(t, "size"),
			}
		}), 2, most)
	}
	each(t, anyMedia(), func(t *testing.T, m medium) {
		clients := m.network(t, setup{})
		ours, control := m.network(t, setup{}).listenAt(t, "tcp", "127.0.0.1:0"), plainNetwork.listenAt(t, "tcp", "127.0.0.1:0")
		rapid.Check(t, func(t *rapid.T) {
			script := slices.Concat(steps(gentle, 8).Draw(t, "start"), steps(actions, 16).Draw(t, "end"))
			require.Equal(t, runScript(t, plainNetwork, control, script), runScript(t, clients, ours, script))
		})
	})
}
