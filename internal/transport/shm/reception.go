//go:build linux

package shm

import (
	"crypto/rand"
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// maxCallers bounds the sockets that have been accepted and have sent nothing yet.
const maxCallers = 64

// A reception is a shard's listening sockets. Nothing watches them: a client has sent its segment before
// it asks to join that, so the handshake which needs a segment collects it.
type reception struct {
	policy    Policy
	place     place
	listeners []int
	callers   []int // oldest first
}

// open starts to listen, unless that has been done.
func (r *reception) open() error {
	if r.listeners != nil {
		return nil
	}
	_, _ = rand.Read(r.place[:]) // never fails
	if r.policy.Folder != "" {
		removeLeftovers(r.policy.Folder)
	}
	for _, address := range r.policy.addresses(r.place) {
		fd, err := listenAt(address)
		if err != nil {
			return errors.Join(err, r.close())
		}
		r.listeners = append(r.listeners, fd)
	}
	return nil
}

// collect calls met for each visitor that has sent something. Unless that has an error, met takes the meeting.
func (r *reception) collect(met func(meeting, error)) error {
	heard := func(socket int) bool {
		m, err := r.policy.receive(socket)
		if errors.Is(err, unix.EAGAIN) {
			return false
		}
		if met(m, err); err != nil {
			_ = unix.Close(socket) // the handshake tells the visitor why
		}
		return true
	}
	r.callers = slices.DeleteFunc(r.callers, heard)
	for _, listener := range r.listeners {
		for range unix.SOMAXCONN { // a flood must not keep us here
			socket, _, err := unix.Accept4(listener, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
			if errors.Is(err, unix.EAGAIN) {
				break
			} else if err != nil {
				return os.NewSyscallError("accept", err)
			}
			if !heard(socket) {
				r.keep(socket)
			}
		}
	}
	return nil
}

func (r *reception) keep(socket int) {
	if r.callers = append(r.callers, socket); len(r.callers) > maxCallers {
		_ = unix.Close(r.callers[0]) // it has had the longest to speak
		r.callers = r.callers[1:]
	}
}

func (r *reception) close() (err error) {
	for _, fd := range slices.Concat(r.listeners, r.callers) {
		err = errors.Join(err, unix.Close(fd))
	}
	if path := r.policy.addresses(r.place)[0]; r.listeners != nil && !isAbstract(path) {
		_ = os.Remove(path) // the folder may have gone first
	}
	r.listeners, r.callers = nil, nil
	return err
}
