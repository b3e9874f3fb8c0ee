package cm

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
	"github.com/verbena-rdma/verbena/reactor"
)

const (
	defaultBacklog = 1024
	maxBacklog     = 1 << 16
	eventsPerTurn  = 32
)

// Config describes a Manager. The nil and the zero Config work.
type Config struct {
	// Reactor handles the events of the manager and its devices, and must stay open as long as the
	// manager. By default the manager runs one of its own.
	Reactor *reactor.Reactor
	// Source is the local address of outgoing connections. By default the routing table picks it.
	Source netip.Addr
	// TrafficClass is the IP type of service, which lossless RoCE needs. By default it is the
	// device's.
	TrafficClass uint8
	// Backlog is how many requests can wait for Listener.Next: 1024 by default, and at most 65536.
	// Further ones are refused.
	Backlog int
}

// An owner is the listener or connection that an identifier belongs to.
type owner interface {
	// handle runs on the reactor.
	handle(ibverbs.CMEvent)
	// end says that no more events will come.
	end(cause error)
	Close() error
}

// A Manager makes and accepts connections, and owns the devices that they use. Its methods are
// safe from many goroutines.
type Manager struct {
	config     Config
	ownReactor bool
	channel    ibverbs.CMChannel
	source     *reactor.Source
	close      func() error
	stoppers   sync.WaitGroup // started only on the reactor

	mu     sync.Mutex
	err    error // why nothing new can start
	owners map[ibverbs.CMID]owner

	devicesMu sync.Mutex                // held while a device opens, and so never on the reactor
	devices   map[string]*device.Device // nil once closed
}

// Open starts a manager. The error matches [device.ErrNoLibrary] if librdmacm is missing,
// [device.ErrNoDevice] on a host with no device, and errors.ErrUnsupported in a build without cgo
// or for another system than Linux.
func Open(config *Config) (_ *Manager, err error) {
	m := &Manager{owners: map[ibverbs.CMID]owner{}, devices: map[string]*device.Device{}}
	m.close = sync.OnceValue(m.shutDown)
	if config != nil {
		m.config = *config
	}
	if n := m.config.Backlog; n < 0 || n > maxBacklog {
		return nil, fmt.Errorf("open connection manager: Backlog is %d, and must be from 0 to %d", n, maxBacklog)
	}
	if m.channel, err = ibverbs.OpenCM(); err != nil {
		return nil, err
	}
	if m.config.Reactor == nil {
		if m.config.Reactor, err = reactor.New(); err != nil {
			return nil, errors.Join(err, m.Close())
		}
		m.ownReactor = true
	}
	m.mu.Lock() // keeps fail from reading m.source early
	m.source, err = m.config.Reactor.Watch(m.channel.FD(), m.dispatch)
	m.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

// Device returns the manager's handle to the named device, which it opens on first use and closes
// with itself. Connections on that device use it, so queues and memory can be prepared ahead.
func (m *Manager) Device(name string) (*device.Device, error) {
	if name == "" || name == device.Soft {
		return nil, fmt.Errorf("%w: the connection manager needs a real one by name, not %q", device.ErrNoDevice, name)
	}
	m.devicesMu.Lock()
	defer m.devicesMu.Unlock()
	if m.devices == nil {
		return nil, errManagerClosed
	}
	if dev, ok := m.devices[name]; ok {
		if _, err := dev.Port(1); !errors.Is(err, syscall.EIO) && !errors.Is(err, net.ErrClosed) {
			return dev, nil
		}
		// It was removed, or closed by mistake. One of that name may be there again.
		delete(m.devices, name)
		if err := dev.Close(); err != nil {
			return nil, err
		}
	}
	dev, err := device.Open(&device.Config{Name: name, Reactor: m.config.Reactor})
	if err != nil {
		return nil, err
	}
	if dev.Info().IWARP {
		return nil, errors.Join(fmt.Errorf("device %s uses iWARP: %w", name, errors.ErrUnsupported), dev.Close())
	}
	m.devices[name] = dev
	return dev, nil
}

// newOwner makes an identifier and routes its events to what build makes of it.
func newOwner[T owner](m *Manager, build func(ibverbs.CMID) T) (none T, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.err != nil {
		return none, m.err
	}
	id, err := m.channel.NewID()
	if err != nil {
		return none, explainCredentials(err)
	}
	if class := m.config.TrafficClass; class != 0 {
		if err := id.SetTOS(class); err != nil {
			return none, errors.Join(err, id.Close())
		}
	}
	made := build(id)
	m.owners[id] = made
	return made, nil
}

// release destroys an identifier. It stays listed until then, so that Close waits for its owner.
func (m *Manager) release(id ibverbs.CMID) error {
	err := id.Close()
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.owners, id)
	return err
}

func (m *Manager) dispatch() (more bool) {
	for range eventsPerTurn {
		event, ok, err := m.channel.Next()
		if err != nil {
			m.fail(err)
		}
		if !ok {
			return false
		}
		m.mu.Lock()
		to := m.owners[event.ID]
		m.mu.Unlock()
		if to != nil {
			to.handle(event)
		} else if event.Request != nil {
			_ = event.Request.Close() // its listener has just closed, so nobody is left to tell
		}
	}
	return true
}

// fail wakes every waiter when events can no longer be read.
func (m *Manager) fail(err error) {
	for _, o := range m.refuse(err) {
		o.end(err)
	}
	m.source.Pause()
}

// refuse stops anything new from starting, and lists what exists.
func (m *Manager) refuse(cause error) []owner {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.err = cause
	return slices.Collect(maps.Values(m.owners))
}

// Close closes the manager's listeners, connections and devices, with everything made on them.
// Calls that wait return an error that matches net.ErrClosed. It is safe to call twice.
func (m *Manager) Close() error { return m.close() }

func (m *Manager) shutDown() (err error) {
	if m.source != nil {
		err = m.source.Close()
	}
	for _, o := range m.refuse(errManagerClosed) {
		err = errors.Join(err, o.Close())
	}
	m.stoppers.Wait()
	err = errors.Join(err, m.channel.Close())
	m.devicesMu.Lock()
	defer m.devicesMu.Unlock()
	for _, dev := range m.devices {
		err = errors.Join(err, dev.Close())
	}
	m.devices = nil
	if m.ownReactor {
		err = errors.Join(err, m.config.Reactor.Close())
	}
	return err
}
