//go:build linux

package shm

import (
	"cmp"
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
	disposal  *disposal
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
			r.close()
			return err
		}
		r.listeners = append(r.listeners, fd)
	}
	return nil
}

// collect calls met for each visitor that has sent something. Unless that has an error, met takes the meeting.
func (r *reception) collect(met func(meeting, error)) error {
	heard := func(socket int) bool {
		m, err := r.receive(socket)
		if errors.Is(err, unix.EAGAIN) {
			return false
		}
		if met(m, err); err != nil {
			r.disposal.close(socket) // the handshake tells the visitor why
		}
		return true
	}
	r.callers = slices.DeleteFunc(r.callers, heard)
	for _, listener := range r.listeners {
		for range unix.SOMAXCONN { // a flood must not keep us here
			if r.disposal.full() {
				return errors.New("the descriptors of earlier visitors are slow to close")
			}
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

// receive takes what a visitor has sent on a socket, which stays the caller's. It fails with EAGAIN if that
// is nothing yet. The secret is valid even if the visitor is then refused.
//
// It only peeks until it knows the descriptor for a segment, so that it drops no other; see disposal.
func (r *reception) receive(socket int) (m meeting, err error) {
	m.socket = socket
	user, own, refusal := r.policy.judge(socket)
	var control []byte
	if refusal == nil {
		control = make([]byte, unix.CmsgSpace(4))
	}
	n, controlLen, flags, _, err := unix.Recvmsg(socket, m.secret[:], control, unix.MSG_PEEK|unix.MSG_CMSG_CLOEXEC)
	if err != nil || refusal != nil {
		return m, cmp.Or(os.NewSyscallError("recvmsg", err), refusal)
	}
	var files []int
	if messages, _ := unix.ParseSocketControlMessage(control[:controlLen]); len(messages) > 0 {
		files, _ = unix.ParseUnixRights(&messages[0]) // anything else is refused below
	}
	err = errors.New("the client sent no shared memory, or this process has no descriptor left for it")
	if n == secretSize && len(files) == 1 && flags&unix.MSG_CTRUNC == 0 {
		err = checkSegment(files[0], own, user)
	}
	if err != nil {
		r.disposal.close(files...)
		return m, err
	}
	defer unix.Close(files[0])
	if _, err := unix.Read(socket, m.secret[:]); err != nil {
		return m, os.NewSyscallError("read", err)
	}
	m.segment, err = mapSegment(files[0], serverSide, own)
	return m, err
}

func (r *reception) keep(socket int) {
	if r.callers = append(r.callers, socket); len(r.callers) > maxCallers {
		r.disposal.close(r.callers[0]) // it has had the longest to speak
		r.callers = r.callers[1:]
	}
}

func (r *reception) close() {
	r.disposal.close(slices.Concat(r.listeners, r.callers)...)
	if path := r.policy.addresses(r.place)[0]; r.listeners != nil && !isAbstract(path) {
		_ = os.Remove(path) // the folder may have gone first
	}
	r.listeners, r.callers = nil, nil
}
