package socket

import (
	"errors"
	"net"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/reactor"
)

// A Lifeline is a socket that carries no data, and whose end means that the peer has gone.
type Lifeline struct {
	mu        sync.Mutex // the reactor may call, and so may Close, before Watch has returned
	socket    *Socket
	watch     *reactor.Source
	keepAlive *time.Timer // nil unless the socket is Proxied
	closed    bool
}

// A Proxied is a connection that something between its ends may close if it stays idle. A Lifeline writes a
// byte to it at every KeepAlive, and ignores the peer's bytes.
type Proxied struct {
	net.Conn
	KeepAlive time.Duration
}

// Watch takes over conn, even if it fails, and has the reactor call gone once it ends or, unless it is Proxied,
// has anything to read.
func (l *Lifeline) Watch(conn net.Conn, r *reactor.Reactor, gone func()) (err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		_ = conn.Close() // nothing was sent on it that could be lost
		return nil
	}
	proxied, isProxied := conn.(Proxied)
	if isProxied {
		conn = proxied.Conn
	}
	if l.socket, err = Detach(conn); err != nil {
		return err
	}
	if isProxied {
		l.keepAlive = time.AfterFunc(proxied.KeepAlive, func() { l.stir(proxied.KeepAlive) })
	}
	l.watch, err = r.Watch(l.socket.FD(), func() (more bool) {
		l.mu.Lock()
		defer l.mu.Unlock()
		if !isProxied || l.closed || !discardBytes(l.socket.FD()) {
			l.watch.Pause()
			gone()
		}
		return false
	})
	return err
}

func (l *Lifeline) stir(again time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		sendByte(l.socket.FD())
		l.keepAlive.Reset(again)
	}
}

// Close closes the socket, if there is one, and any that Watch is given later.
func (l *Lifeline) Close() error {
	l.mu.Lock()
	l.closed = true
	l.mu.Unlock()
	if l.keepAlive != nil {
		l.keepAlive.Stop()
	}
	var err error
	if l.watch != nil {
		err = l.watch.Close()
	}
	if l.socket != nil {
		err = errors.Join(err, l.socket.Close())
	}
	return err
}
