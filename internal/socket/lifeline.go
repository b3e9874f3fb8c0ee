package socket

import (
	"errors"
	"net"
	"sync"

	"github.com/verbena-rdma/verbena/reactor"
)

// A Lifeline is a socket that carries nothing, and whose end means that the peer has gone.
type Lifeline struct {
	mu     sync.Mutex // the reactor may call, and so may Close, before Watch has returned
	socket *Socket
	watch  *reactor.Source
	closed bool
}

// Watch takes over conn, even if it fails, and has the reactor call gone once anything happens on it.
func (l *Lifeline) Watch(conn net.Conn, r *reactor.Reactor, gone func()) (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		_ = conn.Close() // nothing was sent on it that could be lost
		return nil
	}
	if l.socket, err = Detach(conn); err != nil {
		return err
	}
	l.watch, err = r.Watch(l.socket.FD(), func() (more bool) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.watch.Pause()
		gone()
		return false
	})
	return err
}

// Close closes the socket, if there is one, and any that Watch is given later.
func (l *Lifeline) Close() error {
	l.mu.Lock()
	l.closed = true
	l.mu.Unlock()
	var err error
	if l.watch != nil {
		err = l.watch.Close()
	}
	if l.socket != nil {
		err = errors.Join(err, l.socket.Close())
	}
	return err
}
