package buffer

import (
	"errors"
	"fmt"
	"strings"
	"syscall"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

// A Use is a set of the things that memory is registered for.
type Use uint16

// The uses, which combine with |.
const (
	// Local memory is only the local end of requests. The other uses include that.
	Local Use = 0
	// RemoteRead lets a peer read the memory.
	RemoteRead = Use(verbs.UseRead)
	// RemoteWrite lets a peer write to the memory, also with an atomic write.
	RemoteWrite = Use(verbs.UseWrite)
	// RemoteAtomic lets a peer compare-and-swap and fetch-and-add.
	RemoteAtomic = Use(verbs.UseAtomic)
	// RemoteFlush lets a peer flush its writes for visibility. An emulated flush is a read, so a
	// peer that goes round package qp can read the memory too.
	RemoteFlush = Use(verbs.UseFlush)
	// Persistent is RemoteFlush, and also declares that what reaches this memory survives a loss of
	// power, as with persistent memory that the device writes to directly. Nothing can check that.
	// Without the declaration, a peer's flush for persistence is refused.
	Persistent = Use(verbs.UsePersistent)
	// ReadOnly is for memory that must not be written to, such as a read-only mapping.
	ReadOnly = Use(verbs.UseReadOnly)
	// RelaxedOrdering lets the device write to the memory in any order, which is faster on some hosts.
	// A completion still shows that the data of its request, and of earlier ones, has landed. But two
	// writes to the same bytes may land in either order, and seeing one byte change says nothing of
	// another. It does not combine with RemoteFlush or Persistent, since an emulated flush relies on
	// order. A device or kernel that lacks it keeps the order.
	RelaxedOrdering = Use(verbs.UseRelaxedOrdering)
)

var useNames = []string{"RemoteRead", "RemoteWrite", "RemoteAtomic", "RemoteFlush", "Persistent", "ReadOnly", "RelaxedOrdering"}

// String gives the names of the uses, joined by |.
func (u Use) String() string {
	var names []string
	for i, name := range useNames {
		if u&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if unknown := u >> len(useNames) << len(useNames); unknown != 0 {
		names = append(names, fmt.Sprintf("%#x", uint16(unknown)))
	}
	if names == nil {
		return "Local"
	}
	return strings.Join(names, "|")
}

// Register pins memory and registers it with dev for the given use. It may be a mapping, which
// must stay until the region is closed, or part of the Go heap, which the region keeps alive.
//
// The rights are those of any peer that is connected to dev and knows or guesses the key. A window
// gives them to one queue pair alone.
func Register(dev *device.Device, memory []byte, use Use) (*Region, error) {
	d := (*verbs.Device)(dev)
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Leave()
	if err := checkUse(d, len(memory), use); err != nil {
		return nil, fmt.Errorf("register memory: %w", err)
	}
	uses := verbs.Use(use) | nativeUses(d, use)
	region, err := register(d, memory, uses)
	if err != nil && uses&verbs.NativePersistence != 0 {
		// The kernel allows the native flush only on memory that it knows to be persistent.
		uses &^= verbs.NativePersistence
		region, err = register(d, memory, uses)
	}
	if errors.Is(err, syscall.EFAULT) {
		err = fmt.Errorf("%w; read-only memory needs ReadOnly, and a writable file must be on tmpfs, "+
			"hugetlbfs or a DAX device", err)
	}
	if err != nil {
		return nil, err
	}
	// The domain deregisters what is left when the device closes, also if buffers are held.
	child := d.Adopt(verbs.StageMemory, "memory region", func() error { return nil })
	region.SetHome(mem.Home{Domain: d.Domain(), Use: uint16(uses), Closed: child.Forget})
	return (*Region)(region), nil
}

func checkUse(d *verbs.Device, size int, use Use) error {
	attr := d.Attr()
	switch {
	case use>>len(useNames) != 0:
		return fmt.Errorf("the use %v is unknown", use)
	case use&ReadOnly != 0 && use&^(ReadOnly|RemoteRead|RelaxedOrdering) != 0:
		return fmt.Errorf("the use is %v, but ReadOnly combines only with RemoteRead and RelaxedOrdering", use)
	case use&RelaxedOrdering != 0 && use&(RemoteFlush|Persistent) != 0:
		return fmt.Errorf("the use is %v, but a flush needs the order that RelaxedOrdering gives up", use)
	case use&RemoteAtomic != 0 && !d.Has(driver.CapAtomics):
		return fmt.Errorf("device %s has no atomics: %w", attr.Name, errors.ErrUnsupported)
	case uint64(size) > attr.MaxMRSize:
		return fmt.Errorf("%d bytes are above the limit of %d on device %s", size, attr.MaxMRSize, attr.Name)
	}
	return nil
}

func nativeUses(d *verbs.Device, use Use) (native verbs.Use) {
	if use&(RemoteFlush|Persistent) != 0 && d.Has(driver.CapFlushVisibility) {
		native |= verbs.NativeVisibility
	}
	if use&Persistent != 0 && d.Has(driver.CapFlushPersistence) {
		native |= verbs.NativePersistence
	}
	if use&RemoteWrite != 0 && d.Has(driver.CapAtomicWrite) {
		native |= verbs.NativeAtomicWrite
	}
	return native
}

func register(d *verbs.Device, memory []byte, use verbs.Use) (*mem.Region, error) {
	access := use.RemoteAccess() | ordering(use&verbs.UseRelaxedOrdering != 0)
	if use&verbs.UseReadOnly == 0 {
		access |= d.LocalAccess()
	}
	region, err := pin(d, memory, access)
	if errors.Is(err, syscall.EOPNOTSUPP) { // a file on a DAX file system can only be paged on demand
		if onDemand, err := pin(d, memory, access|driver.AccessOnDemand); err == nil {
			return onDemand, nil
		}
	}
	return region, err
}

func ordering(relaxed bool) driver.Access {
	if relaxed {
		return driver.AccessRelaxedOrdering
	}
	return 0
}

func pin(d *verbs.Device, memory []byte, access driver.Access) (*mem.Region, error) {
	region, err := mem.NewRegion(memory, access)
	if err == nil {
		_, err = region.Chunk().Register(d.Domain())
	}
	return region, err
}
