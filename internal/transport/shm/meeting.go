//go:build linux

package shm

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/userns"
)

// A server's shard listens on an abstract Unix socket, and on one in the policy's folder. Both are named
// for its place, which its hello gives. A client connects, checks the server's user, and sends a secret
// with a segment. The handshake then proves that its client knows that secret.
const (
	placeSize  = 8
	secretSize = 32

	socketPrefix, socketSuffix = "verbena-", ".sock"
)

type (
	place  [placeSize]byte
	secret [secretSize]byte
)

func (p place) socketName() string { return socketPrefix + hex.EncodeToString(p[:]) + socketSuffix }

// segmentID names a segment in handshakes, which others may read.
func (s *secret) segmentID() uint64 {
	digest := sha256.Sum256(s[:])
	return binary.LittleEndian.Uint64(digest[:])
}

// proof ties a connection on the segment to the handshake in which the server sent nonce. It
// covers the inode, so that whoever has intercepted the secret cannot put other memory in between.
func (s *secret) proof(inode uint64, conn uint32, nonce []byte) []byte {
	text := binary.LittleEndian.AppendUint64(append(make([]byte, 0, 64), s[:]...), inode)
	digest := sha256.Sum256(append(binary.LittleEndian.AppendUint32(text, conn), nonce...))
	return digest[:16]
}

// standsForAnyone reports whether the kernel gives this id to every user that our namespace does not map.
func standsForAnyone(id uint32) bool {
	const overflowID = 65534
	return id == overflowID && userns.Inside(true)
}

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

// addresses lists where a place's sockets are. The folder comes first, since it reaches further.
func (p Policy) addresses(at place) []string {
	if p.Folder == "" {
		return []string{"@" + at.socketName()}
	}
	return []string{filepath.Join(p.Folder, at.socketName()), "@" + at.socketName()}
}

func isAbstract(address string) bool { return address[0] == '@' }

func listenAt(address string) (int, error) {
	fd, err := newSocket()
	if err != nil {
		return -1, err
	}
	if isAbstract(address) {
		err = unix.Bind(fd, &unix.SockaddrUnix{Name: address})
	} else {
		err = bindForAll(fd, address)
	}
	if err == nil {
		err = unix.Listen(fd, unix.SOMAXCONN)
	}
	if err != nil {
		return -1, errors.Join(fmt.Errorf("listen at %s: %w", address, err), unix.Close(fd))
	}
	return fd, nil
}

func connectTo(address string) (int, error) {
	fd, err := newSocket()
	if err != nil {
		return -1, err
	}
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: address}); err != nil {
		_ = unix.Close(fd) // it was never used
		return -1, fmt.Errorf("connect to %s: %w", address, err)
	}
	return fd, nil
}

// admit judges a user as the kernel has named it to us. Own says that it is ours, and so can be trusted with loans.
func (u Users) admit(id uint32) (own bool, err error) {
	switch {
	case id == uint32(os.Geteuid()) && !standsForAnyone(id):
		return true, nil
	case u.Any || slices.Contains(u.IDs, id):
		return false, nil
	}
	return false, fmt.Errorf("%w, with the id %d, which VERBENA_SHM_USERS does not allow", ErrOtherUser, id)
}

// judge asks the kernel who is at the other end of a socket.
func (p Policy) judge(socket int) (user uint32, own bool, err error) {
	credentials, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, false, os.NewSyscallError("getsockopt", err)
	}
	own, err = p.Users.admit(credentials.Uid)
	return credentials.Uid, own, err
}

// A meeting is what both sides have once a segment has been passed.
type meeting struct {
	socket  int
	secret  secret
	segment segment
}

// visit gives a new segment to the server at a place.
func (p Policy) visit(at place, disposal *disposal) (m meeting, err error) {
	if m.socket, err = p.connect(at); err != nil {
		return m, err
	}
	defer func() {
		if err != nil {
			m.segment.unmap()
			disposal.close(m.socket)
		}
	}()
	_, own, err := p.judge(m.socket)
	if err != nil {
		return m, err
	}
	file, err := createSegment(own)
	if err != nil {
		return m, err
	}
	defer unix.Close(file)
	if m.segment, err = mapSegment(file, clientSide, own); err != nil {
		return m, err
	}
	_, _ = rand.Read(m.secret[:]) // never fails
	return m, os.NewSyscallError("sendmsg", unix.Sendmsg(m.socket, m.secret[:], unix.UnixRights(file), nil, unix.MSG_NOSIGNAL))
}

func (p Policy) connect(at place) (socket int, err error) {
	for _, address := range p.addresses(at) {
		if socket, err = connectTo(address); !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, unix.ENOENT) {
			return socket, err
		}
	}
	if p.Folder == "" {
		return -1, fmt.Errorf("%w, and VERBENA_SHM_DIR names no folder that both can reach", ErrOtherNetwork)
	}
	return -1, fmt.Errorf("%w or on another host, and has no socket in %s (VERBENA_SHM_DIR)", ErrOtherNetwork, p.Folder)
}
