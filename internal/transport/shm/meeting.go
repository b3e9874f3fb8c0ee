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
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/mem"
)

// A server's shard listens on an abstract Unix socket, and on one in the policy's folder. Both are named
// for its place, which its hello gives. A client connects, checks the server's user, and sends a secret
// with a segment. The handshake then proves that its client knows that secret.
const (
	placeSize  = 8
	secretSize = 32

	socketPrefix, socketSuffix = "verbena-", ".sock"
	// maxPath is the room in a socket's address.
	maxPath = 107
	// A socket in the folder that refuses connections is a leftover once it is this old. A younger one may
	// be about to listen.
	leftoverAge = time.Minute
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

// proof ties a connection on the segment to the handshake in which the server sent nonce.
func (s *secret) proof(conn uint32, nonce []byte) []byte {
	text := append(binary.LittleEndian.AppendUint32(append(make([]byte, 0, 64), s[:]...), conn), nonce...)
	digest := sha256.Sum256(text)
	return digest[:16]
}

// standsForAnyone reports whether the kernel gives this id to every user that our namespace does not map.
func standsForAnyone(id uint32) bool {
	const overflowID = 65534
	return id == overflowID && mem.InUserNamespace()
}

// CheckFolder says why sockets cannot be made in a folder.
func CheckFolder(folder string) error {
	if longest := maxPath - len(place{}.socketName()) - 1; len(folder) > longest {
		return fmt.Errorf("the path %s is too long for a socket in it: use one of up to %d bytes", folder, longest)
	}
	// The slash makes a file fail, with ENOTDIR.
	if err := unix.Faccessat(unix.AT_FDCWD, folder+"/", unix.W_OK|unix.X_OK, unix.AT_EACCESS); err != nil {
		return fmt.Errorf("cannot make a socket in %s: %w: name a folder that exists, and that this user can write to", folder, err)
	}
	return nil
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
	if err = unix.Bind(fd, &unix.SockaddrUnix{Name: address}); err == nil {
		err = unix.Listen(fd, unix.SOMAXCONN)
	}
	if err == nil && !isAbstract(address) {
		err = os.Chmod(address, 0o666) // the policy decides who is let in, and says why not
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

// removeLeftovers removes the sockets of killed processes. Any that it cannot remove does no harm.
func removeLeftovers(folder string) {
	entries, _ := os.ReadDir(folder)
	for _, entry := range entries {
		ours, _ := filepath.Match(socketPrefix+"*"+socketSuffix, entry.Name())
		info, err := entry.Info()
		if !ours || err != nil || info.Mode().Type() != os.ModeSocket || time.Since(info.ModTime()) < leftoverAge {
			continue
		}
		path := filepath.Join(folder, entry.Name())
		if fd, err := connectTo(path); err == nil {
			_ = unix.Close(fd)
		} else if errors.Is(err, unix.ECONNREFUSED) {
			_ = os.Remove(path)
		}
	}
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
func (p Policy) judge(socket int) (own bool, err error) {
	credentials, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return false, os.NewSyscallError("getsockopt", err)
	}
	return p.Users.admit(credentials.Uid)
}

// A meeting is what both sides have once a segment has been passed.
type meeting struct {
	socket  int
	secret  secret
	segment segment
}

// visit gives a new segment to the server at a place.
func (p Policy) visit(at place) (m meeting, err error) {
	if m.socket, err = p.connect(at); err != nil {
		return m, err
	}
	defer func() {
		if err != nil {
			m.segment.unmap()
			err = errors.Join(err, unix.Close(m.socket))
		}
	}()
	own, err := p.judge(m.socket)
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

// receive takes what a visitor has sent on a socket, which stays the caller's. It fails with EAGAIN if that
// is nothing yet. The secret is valid even if the visitor is then refused.
func (p Policy) receive(socket int) (m meeting, err error) {
	m.socket = socket
	control := make([]byte, unix.CmsgSpace(4))
	n, controlLen, _, _, err := unix.Recvmsg(socket, m.secret[:], control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return m, os.NewSyscallError("recvmsg", err)
	}
	var files []int
	if messages, _ := unix.ParseSocketControlMessage(control[:controlLen]); len(messages) > 0 {
		files, _ = unix.ParseUnixRights(&messages[0]) // anything else is refused below
	}
	for _, file := range files {
		defer unix.Close(file)
	}
	own, err := p.judge(socket)
	switch {
	case err != nil:
	case n != secretSize || len(files) != 1:
		err = errors.New("the client sent no shared memory, or this process has no descriptor left for it")
	default:
		if err = checkSegment(files[0], own); err == nil {
			m.segment, err = mapSegment(files[0], serverSide, own)
		}
	}
	return m, err
}
