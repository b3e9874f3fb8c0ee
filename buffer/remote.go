package buffer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

// RemoteSize is the length of a marshalled [Remote], which fits the private data of package cm.
const RemoteSize = 24

// The format is big-endian: version (1 byte), zero (1), uses (2), key (4), address (8), length (8).
const remoteVersion = 1

// A Remote describes a range of a peer's memory: where it is, its key and what it may be used for.
// The owner gets one from [Region.Remote], and sends it marshalled. A request is checked against it
// before it is posted.
//
// It is a small value that holds nothing. A method that cannot give a valid Remote gives one that
// fails every request with the reason, so lengths that a peer sent cannot cause a panic.
type Remote verbs.Remote

// Remote describes the whole region to a peer. The region must have been registered for a remote
// use, and the descriptor works until it is closed.
func (r *Region) Remote() Remote {
	region := (*mem.Region)(r)
	home := region.Home()
	if verbs.Use(home.Use)&verbs.PeerUses == 0 {
		return badRemote(errors.New("the region is not registered for a remote use"))
	}
	registration, ok := region.Chunk().Registered(home.Domain)
	if !ok {
		return badRemote(fmt.Errorf("memory region: %w", net.ErrClosed))
	}
	data := region.Bytes()
	return newRemote(mem.Addr(data), uint64(len(data)), registration.MR.RKey(), verbs.Use(home.Use))
}

// NewRemote describes memory that a peer announced in a format of its own. Flushes and atomic
// writes to it are emulated.
func NewRemote(addr uint64, length int, key uint32, use Use) Remote {
	if length < 0 {
		return badRemote(fmt.Errorf("remote range has the negative length %d", length))
	}
	return newRemote(addr, uint64(length), key, verbs.Use(use)&verbs.PeerUses)
}

func newRemote(addr, length uint64, key uint32, use verbs.Use) Remote {
	switch {
	case length > math.MaxInt || addr+length < addr:
		return badRemote(fmt.Errorf("remote range of %d bytes at %#x is beyond the address space", length, addr))
	case use&verbs.PeerUses == 0:
		return badRemote(errors.New("remote range allows no remote use"))
	}
	return Remote(verbs.NewRemote(addr, length, key, use&(verbs.PeerUses|verbs.NativeUses)))
}

func badRemote(err error) Remote { return Remote(verbs.BadRemote(err)) }

// Addr is the address of the first byte, in the owner's address space.
func (r Remote) Addr() uint64 {
	addr, _, _ := verbs.Remote(r).Range()
	return addr
}

// Len is the number of bytes.
func (r Remote) Len() int {
	_, length, _ := verbs.Remote(r).Range()
	return int(length)
}

// Key is the remote key.
func (r Remote) Key() uint32 {
	_, _, key := verbs.Remote(r).Range()
	return key
}

// Use is what the owner allows.
func (r Remote) Use() Use { return Use(verbs.Remote(r).Use() & verbs.PeerUses) }

// Err says why r is not valid, or is nil.
func (r Remote) Err() error {
	if err := verbs.Remote(r).Err(); err != nil || r.Use() != Local {
		return err
	}
	return errors.New("the Remote is zero")
}

// Slice describes the bytes from offset from up to offset to. If that is out of range, the result
// is not valid.
func (r Remote) Slice(from, to int) Remote {
	if r.Err() != nil {
		return r
	}
	if from < 0 || from > to || to > r.Len() {
		return badRemote(fmt.Errorf("range [%d:%d] is outside the remote memory of %d bytes", from, to, r.Len()))
	}
	return Remote(verbs.NewRemote(r.Addr()+uint64(from), uint64(to-from), r.Key(), verbs.Remote(r).Use()))
}

// String describes the range, and leaves out the key.
func (r Remote) String() string {
	if err := r.Err(); err != nil {
		return "invalid remote: " + err.Error()
	}
	return fmt.Sprintf("%d bytes at %#x for %v", r.Len(), r.Addr(), r.Use())
}

// MarshalBinary gives [RemoteSize] bytes that start with the version of their format.
func (r Remote) MarshalBinary() ([]byte, error) {
	if err := r.Err(); err != nil {
		return nil, err
	}
	data := append(make([]byte, 0, RemoteSize), remoteVersion, 0)
	data = binary.BigEndian.AppendUint16(data, uint16(verbs.Remote(r).Use()))
	data = binary.BigEndian.AppendUint32(data, r.Key())
	data = binary.BigEndian.AppendUint64(data, r.Addr())
	return binary.BigEndian.AppendUint64(data, uint64(r.Len())), nil
}

// UnmarshalBinary reads what MarshalBinary wrote. It ignores uses that it does not know, and bytes
// after the descriptor, such as the padding of private data.
func (r *Remote) UnmarshalBinary(data []byte) error {
	switch {
	case len(data) > 0 && data[0] != remoteVersion:
		*r = badRemote(fmt.Errorf("remote descriptor has version %d, and only %d is known", data[0], remoteVersion))
	case len(data) < RemoteSize:
		*r = badRemote(fmt.Errorf("remote descriptor is truncated: %d bytes of %d", len(data), RemoteSize))
	default:
		order := binary.BigEndian
		*r = newRemote(order.Uint64(data[8:]), order.Uint64(data[16:]), order.Uint32(data[4:]), verbs.Use(order.Uint16(data[2:])))
	}
	return r.Err()
}
