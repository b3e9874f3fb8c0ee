package reactor

import (
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/internal/epoll"
)

const watched = epoll.Readable | epoll.PeerClosed

// A Source is a descriptor that a reactor watches. Its methods are safe from many goroutines.
type Source struct {
	reactor   *Reactor
	fd        int
	token     uint64
	scheduled bool // guarded by reactor.mu

	running sync.Mutex // held during a turn
	handle  func() bool
}

// Watch calls handle on the reactor's goroutine, once a round, for as long as fd is readable.
// The handler must not block, since every other source waits for it. It does a bounded amount of
// work, and returns true to get a further turn whether or not fd is readable. It may be called
// with nothing to do. The caller keeps fd, and closes the Source first.
func (r *Reactor) Watch(fd int, handle func() (more bool)) (*Source, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil, errClosed
	}
	r.lastToken++
	s := &Source{reactor: r, fd: fd, token: r.lastToken, handle: handle}
	if err := r.set.Add(fd, watched, s.token); err != nil {
		return nil, fmt.Errorf("reactor: watch descriptor %d: %w", fd, err)
	}
	r.sources[s.token] = s
	return s, nil
}

// Pause stops the turns that the descriptor causes, until Resume.
func (s *Source) Pause() {
	s.listenFor(epoll.Edge) // a hang-up cannot be masked, but Edge keeps it from repeating
}

// Resume undoes Pause.
func (s *Source) Resume() { s.listenFor(watched) }

func (s *Source) listenFor(events epoll.Events) {
	r := s.reactor
	r.mu.RLock()
	defer r.mu.RUnlock()
	if !r.closed && r.sources[s.token] != nil {
		_ = r.set.Modify(s.fd, events, s.token) // cannot fail for a member of the set
	}
}

// Schedule asks for a turn whether or not the descriptor is readable.
func (s *Source) Schedule() {
	if s.enqueue() {
		s.reactor.parker.Interrupt()
	}
}

func (s *Source) enqueue() (added bool) {
	r := s.reactor
	r.mu.Lock()
	defer r.mu.Unlock()
	if s.scheduled || r.closed {
		return false
	}
	s.scheduled = true
	r.scheduled = append(r.scheduled, s)
	return true
}

func (s *Source) turn() (more bool) {
	s.running.Lock()
	defer s.running.Unlock()
	return s.handle != nil && s.handle()
}

// Close stops watching, and waits for a turn in progress. It is safe to call twice, but not from
// the source's own handler.
func (s *Source) Close() error {
	s.running.Lock()
	s.handle = nil
	s.running.Unlock()

	r := s.reactor
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed || r.sources[s.token] == nil {
		return nil
	}
	delete(r.sources, s.token)
	return r.set.Remove(s.fd)
}
