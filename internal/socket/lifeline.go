package socket

import (
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/reactor"
)

// A peer may send so many keep-alive bytes, and so many more for each second. The shortest PeerTimeout makes 400.
const keepAliveBurst, keepAlivesPerSecond = 4096, 1000

// A Lifeline is a socket that carries no data, and whose end means that the peer has gone.
type Lifeline struct {
	mu     sync.Mutex // the reactor may call, and so may Close, before Watch has returned
	socket *Socket
	watch  *reactor.Source
	gone   func()
	ended  bool // it is closed, or has nothing more to tell

	// These are for a socket that is Proxied.
	keepAlive *time.Timer
	since     time.Time
	discarded int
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
	if l.ended {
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
	l.gone, l.since = gone, time.Now()
	if l.watch, err = r.Watch(l.socket.FD(), l.readable); err == nil && isProxied {
		l.keepAlive = time.AfterFunc(proxied.KeepAlive, func() { l.stir(proxied.KeepAlive) })
	}
	return err
}

func (l *Lifeline) readable() (more bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended || l.keepAlive == nil {
		l.end(io.EOF)
		return false
	}
	n, err := discardBytes(l.socket.FD())
	l.discarded += n
	if l.discarded > keepAliveBurst+keepAlivesPerSecond*int(time.Since(l.since).Seconds()) {
		err = io.EOF
	}
	if err != nil {
		l.end(err)
	}
	return false
}

func (l *Lifeline) stir(again time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended {
		return
	}
	if err := sendByte(l.socket.FD()); err != nil {
		l.end(err)
		return
	}
	l.keepAlive.Reset(again)
}

// end calls gone if the socket was closed or reset. One that has timed out says nothing of the peer: our bytes may
// have run over a cable that the connection does without.
func (l *Lifeline) end(cause error) {
	l.watch.Pause()
	if !l.ended && (errors.Is(cause, io.EOF) || errors.Is(cause, syscall.ECONNRESET) || errors.Is(cause, syscall.EPIPE)) {
		l.gone()
	}
	l.ended = true
}

// Close closes the socket, if there is one, and any that Watch is given later.
func (l *Lifeline) Close() error {
	l.mu.Lock()
	l.ended = true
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
