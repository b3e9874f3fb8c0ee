package verbs

import "github.com/verbena-rdma/verbena/internal/driver"

// Use is a set of the things that memory was registered for. The values are part of the format of
// a descriptor.
type Use uint16

// The uses. The native ones say which operations the owner's device carries out for that memory.
const (
	UseRead Use = 1 << iota
	UseWrite
	UseAtomic
	UseFlush
	UsePersistent
	UseReadOnly
	UseRelaxedOrdering

	NativeVisibility  Use = 1 << 8
	NativePersistence Use = 1 << 9
	NativeAtomicWrite Use = 1 << 10

	// PeerUses are those that let a peer in.
	PeerUses = UseRead | UseWrite | UseAtomic | UseFlush | UsePersistent
	// NativeUses are the native ones.
	NativeUses = NativeVisibility | NativePersistence | NativeAtomicWrite
)

// RemoteAccess is the rights that a peer needs for u. An emulated flush is a read, and the owner
// cannot know whether a peer has the native one.
func (u Use) RemoteAccess() (access driver.Access) {
	if u&(UseRead|UseFlush|UsePersistent) != 0 {
		access |= driver.AccessRemoteRead
	}
	if u&UseWrite != 0 {
		access |= driver.AccessRemoteWrite
	}
	if u&UseAtomic != 0 {
		access |= driver.AccessRemoteAtomic
	}
	if u&NativeVisibility != 0 {
		access |= driver.AccessFlushVisibility
	}
	if u&NativePersistence != 0 {
		access |= driver.AccessFlushPersistence
	}
	return access
}

// A Remote is a range of a peer's memory, or the error that made it unusable.
type Remote struct {
	addr, length uint64
	key          uint32
	use          Use
	err          error
}

// NewRemote describes a range.
func NewRemote(addr, length uint64, key uint32, use Use) Remote {
	return Remote{addr: addr, length: length, key: key, use: use}
}

// BadRemote is a Remote that fails whatever uses it.
func BadRemote(err error) Remote { return Remote{err: err} }

// Range gives the address, length and key.
func (r Remote) Range() (addr, length uint64, key uint32) { return r.addr, r.length, r.key }

// Use is what the range is for.
func (r Remote) Use() Use { return r.use }

// Err is what made r unusable.
func (r Remote) Err() error { return r.err }
