package rc

import (
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/socket"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A lifeline is the socket that a link's handshake ran on. On the tcp transport it carries the soft
// device's packets. On the others it carries nothing, and its end means that the peer has gone.
type lifeline struct {
	idle socket.Lifeline

	// These are for the tcp transport.
	socket *socket.Socket
	stream *soft.Stream
}

// TakeSocket gives the link the handshake's connection, even if it fails. It is no error if the link
// has ended already: its user will learn why.
func (l *Link) TakeSocket(conn net.Conn) (err error) {
	l.setup.Lock()
	defer l.setup.Unlock()
	if l.qp == nil {
		_ = conn.Close() // nothing was sent on it that could be lost
		return nil
	}
	line := &l.lifeline
	if line.stream == nil {
		return line.idle.Watch(conn, l.context.shard.reactor, func() { l.failure.Abort(transport.Departed, transport.ErrPeerLost) })
	}
	if line.socket, err = socket.Detach(conn); err != nil {
		return err
	}
	return line.stream.Start(line.socket.TakeFD())
}

func (line *lifeline) trickled() uint64 {
	if line.stream == nil {
		return 0
	}
	return line.stream.Trickled()
}

func (l *Link) queuePairFailed(err *driver.EventError) {
	sign := transport.Definite
	if l.lifeline.stream != nil && err.Type == driver.EventQPFatal {
		sign = transport.Silence // this is how a stream ends, and the teardown asks it why
	}
	l.failure.Abort(sign, err)
}

// blame tells f why the stream has ended, if there is one and it has.
func (line *lifeline) blame(f *failure) {
	if line.stream == nil {
		return
	}
	err := line.stream.Err()
	_, fromSocket := errors.AsType[syscall.Errno](err)
	switch {
	case err == nil:
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, syscall.EPIPE), errors.Is(err, syscall.ECONNRESET):
		f.Abort(transport.Departed, transport.ErrPeerLost)
	case fromSocket:
		f.Abort(transport.Departed, err)
	default:
		f.Abort(transport.Definite, fmt.Errorf("%w: %w", wire.ErrProtocol, err))
	}
}

func (line *lifeline) close() error {
	err := line.idle.Close()
	if line.stream != nil {
		err = errors.Join(err, line.stream.Close())
	}
	if line.socket != nil {
		err = errors.Join(err, line.socket.Close())
	}
	return err
}
