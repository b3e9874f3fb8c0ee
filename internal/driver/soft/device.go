//go:build linux

package soft

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/epoll"
	"github.com/verbena-rdma/verbena/internal/track"
)

var (
	errPlatform error // Linux is supported
	errRemoved  = fmt.Errorf("device %s was removed: %w", Name, syscall.EIO)
	errClosed   = fmt.Errorf("object is already closed: %w", syscall.EBADF)
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

func inUse(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), syscall.EBUSY)
}

func unsupported(what any) error {
	return fmt.Errorf("device %s lacks %v: %w", Name, what, syscall.EOPNOTSUPP)
}

// A limit is a requested size and the range that it must lie in.
type limit struct {
	name               string
	value, least, most int
}

func checkLimits(limits ...limit) error {
	for _, l := range limits {
		if l.value < l.least || l.value > l.most {
			return invalid("%s is %d, and the device takes %d to %d", l.name, l.value, l.least, l.most)
		}
	}
	return nil
}

// A Device is an open context. One lock guards it and everything made from it.
type Device struct {
	mu     sync.Mutex
	faults *Faults
	progress

	// Scratch space for the packet being sent and the packet being received.
	tx, rx header
	spans  [][]byte
	placed barrier

	requests freeList[request]
	receives freeList[receive]
	keys     keyTable
	qps      map[uint32]*qp
	lastQP   uint32
	cqs      map[*cq]struct{}
	channels []*channel
	pds      int
	groups   map[driver.GID]*group

	neighbours neighbours
	streams    streams
	timers     timers
	injected

	events    []driver.Event
	eventBell epoll.Bell

	gid    driver.GID
	model  Model
	item   *track.Item
	closed bool
}

var _ driver.Device = (*Device)(nil)

// Open opens a context with a new random GID.
func Open(opts Options) (*Device, error) {
	if err := opts.Faults.enter(CallOpen); err != nil {
		return nil, err
	}
	defer opts.Faults.exit(CallOpen)

	d := &Device{
		faults:    opts.Faults,
		model:     opts.Faults.model(),
		qps:       make(map[uint32]*qp),
		cqs:       make(map[*cq]struct{}),
		eventBell: -1,
	}
	d.bell, d.timers.fd, d.neighbours.listener = -1, -1, -1
	d.epoch, d.sleepers = time.Now(), 1
	d.lastQP = uint32(d.model.CounterStart) & psnMask
	d.gid[0] = 0xfd // a unique local address
	rand.Read(d.gid[1:])
	if d.model.Attr.GUID == 0 {
		d.model.Attr.GUID = binary.BigEndian.Uint64(d.gid[8:])
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.start(opts); err != nil {
		return nil, errors.Join(fmt.Errorf("open device %s: %w", Name, err), d.release())
	}
	d.item = track.Begin("device context")
	return d, nil
}

func (d *Device) start(opts Options) (err error) {
	if d.faults != nil {
		if d.adopt(d.faults.join(d)); d.switches.removed {
			return syscall.ENODEV
		}
	}
	if d.set, err = epoll.New(); err != nil {
		return err
	}
	if d.eventBell, err = epoll.NewBell(); err != nil {
		return err
	}
	if d.bell, err = epoll.NewBell(); err != nil {
		return err
	}
	if err = d.watch(int(d.bell), epoll.Readable, func(epoll.Events) { d.kicked = false }); err != nil {
		return err
	}
	if err = d.openTimer(); err != nil || opts.NoListen {
		return err
	}
	return d.listen()
}

// Close closes the context and its links. It fails while a PD, a CQ or a channel is open.
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return errClosed
	}
	if d.pds+len(d.cqs)+len(d.channels) > 0 {
		return inUse("device still has %d protection domains, %d completion queues and %d completion channels",
			d.pds, len(d.cqs), len(d.channels))
	}
	d.item.End()
	return d.release()
}

func (d *Device) release() error {
	d.closed = true
	if d.faults != nil {
		d.faults.leave(d)
	}
	for _, s := range d.streams.byAlias {
		s.close()
	}
	for _, l := range d.allLinks() {
		l.end(errClosed)
	}
	var errs []error
	fds := []int{d.neighbours.listener, d.timers.fd, int(d.bell), int(d.eventBell)}
	for _, fd := range append(fds, d.neighbours.greeting...) {
		if fd >= 0 {
			errs = append(errs, os.NewSyscallError("close", unix.Close(fd)))
		}
	}
	if d.set != nil {
		errs = append(errs, d.set.Close())
	}
	return errors.Join(errs...)
}

// begin starts a call and takes the lock. Unless it fails, finish must follow.
func (d *Device) begin(call Call) error {
	if err := d.faults.enter(call); err != nil {
		return err
	}
	d.mu.Lock()
	if d.gone || d.closed {
		err := errRemoved
		if d.closed {
			err = errClosed
		}
		d.finish(call)
		return err
	}
	return nil
}

func (d *Device) finish(call Call) {
	d.unlock()
	d.faults.exit(call)
}

// Attr describes the device.
func (d *Device) Attr() driver.DeviceAttr { return d.model.Attr }

func checkPort(port uint8) error {
	if port != 1 {
		return invalid("device %s has only port 1, not port %d", Name, port)
	}
	return nil
}

// Port describes port 1.
func (d *Device) Port(port uint8) (driver.PortAttr, error) {
	if err := d.begin(CallQuery); err != nil {
		return driver.PortAttr{}, err
	}
	defer d.finish(CallQuery)
	if err := checkPort(port); err != nil {
		return driver.PortAttr{}, err
	}
	state := driver.PortActive
	if d.switches.portDown {
		state = driver.PortDown
	}
	return driver.PortAttr{
		State:      state,
		LinkLayer:  d.model.LinkLayer,
		Gbps:       d.model.Gbps,
		MTU:        d.model.MTU,
		MaxMTU:     maxMTU,
		MaxMessage: d.model.MaxMessage,
		NeedsGRH:   true,
	}, nil
}

// GIDs lists the context's one GID.
func (d *Device) GIDs(port uint8) ([]driver.GIDEntry, error) {
	if err := d.begin(CallQuery); err != nil {
		return nil, err
	}
	defer d.finish(CallQuery)
	if err := checkPort(port); err != nil || d.switches.gidRemoved {
		return nil, err
	}
	entry := driver.GIDEntry{Index: d.switches.gidIndex, GID: d.gid}
	if d.model.LinkLayer == driver.LinkEthernet {
		entry.Type = driver.GIDRoCEv2
	}
	return []driver.GIDEntry{entry}, nil
}

// PKeys gives the model's partition keys.
func (d *Device) PKeys(port uint8) ([]uint16, error) {
	if err := d.begin(CallQuery); err != nil {
		return nil, err
	}
	defer d.finish(CallQuery)
	if err := checkPort(port); err != nil {
		return nil, err
	}
	return slices.Clone(d.model.PKeys), nil
}

// AsyncFD is readable while NextEvent has something.
func (d *Device) AsyncFD() int { return int(d.eventBell) }

// NextEvent takes one async event.
func (d *Device) NextEvent() (driver.Event, bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.events) == 0 {
		return driver.Event{}, false, nil
	}
	event := d.events[0]
	d.keepEvents(d.events[1:])
	return event, true, nil
}

func (d *Device) raise(event driver.Event) {
	if d.events = append(d.events, event); len(d.events) == 1 {
		d.eventBell.Ring()
	}
}

// dropEvents discards the unread events of an object that is being destroyed, as the kernel does.
func (d *Device) dropEvents(concerns func(driver.Event) bool) {
	if len(d.events) > 0 {
		d.keepEvents(slices.DeleteFunc(d.events, concerns))
	}
}

func (d *Device) keepEvents(events []driver.Event) {
	if d.events = events; len(events) == 0 {
		d.events = nil
		d.eventBell.Clear()
	}
}
