package channel

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/hooks"
	"github.com/verbena-rdma/verbena/internal/transport/rc"
	"github.com/verbena-rdma/verbena/internal/transport/shm"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	// MaxMessageSize is the longest payload of a message.
	MaxMessageSize = wire.MaxMessage
	// MaxHeaderSize is the longest header of a message.
	MaxHeaderSize = wire.MaxHeader
	// NoSpin is the Config.Spin that makes waiters sleep at once.
	NoSpin time.Duration = -1
)

// Config configures an Endpoint. Nil and the zero value work.
type Config struct {
	// Transport restricts the endpoint to one transport, which is never replaced silently.
	// The default is $VERBENA_TRANSPORT, or else Auto.
	Transport Transport
	// Devices restricts the RDMA transport to some devices or ports, as in "mlx5_0, mlx5_1:1".
	// The default is $VERBENA_DEVICE, or else all.
	Devices string
	// Disable makes the NICs play lesser ones, to get round a faulty driver. It lists any of "srq",
	// "windows", "inline", "relaxed-ordering" and "rails". The default is $VERBENA_DISABLE, or else none.
	Disable string
	// SHMDir is a folder in which to meet processes of other network namespaces, such as a volume that two
	// pods share. Both ends need it. The default is $VERBENA_SHM_DIR, or else none.
	SHMDir string
	// SHMUsers lists the users, besides this process's own, to share memory with, as in "1337, root", or
	// is "any". Each end must allow the other. The default is $VERBENA_SHM_USERS, or else none.
	SHMUsers string
	// TrafficClass and ServiceLevel mark RDMA packets, as a lossless fabric may require. The
	// traffic class is the DSCP times four; the service level is at most 15. The defaults are
	// $VERBENA_TRAFFIC_CLASS and $VERBENA_SERVICE_LEVEL, or else 0.
	TrafficClass uint8
	ServiceLevel uint8
	// GIDIndex restricts every port to one entry of its GID table. The default is $VERBENA_GID_INDEX, or
	// else the entry that suits the peer.
	GIDIndex *int
	// PKey restricts InfiniBand ports to one partition, whatever the key's top bit. The default is
	// $VERBENA_PKEY, or else a partition that both ends are in.
	PKey uint16

	// Spin is how long a waiter polls before it sleeps, or NoSpin. The default is $VERBENA_SPIN,
	// where 0 is never. If neither is set, a waiter polls for about as long as sleeping and waking
	// has been measured to cost, from 10 µs to 1 ms, and hardly at all while that does not pay.
	Spin time.Duration
	// BusyPoll makes waiters poll for as long as they wait, at the cost of a core each for up to
	// two of them per reactor. They still make way for goroutines that have messages to handle.
	BusyPoll bool
	// Reactors is how many sets of reactor, completion queue and pools the connections are spread
	// over. The sets share no lock on the data path, but for a message longer than the credit window and
	// while pinned memory has run out. The default is 1.
	Reactors int

	// Window is the credit window: how many bytes a peer may send on a connection before they are received, from
	// 1 KiB to 256 MiB. By default this credit window starts at 256 KiB and grows to 4 MiB when that
	// helps, within 64 MiB of growth for the endpoint. For long messages on a fast NIC it grows to
	// 32 MiB, within a quarter of MaxPinned.
	Window int
	// MaxMessageSize is the longest payload that this endpoint receives. A longer Send fails at
	// the peer. The default is the constant of that name.
	MaxMessageSize int
	// MaxPinned caps the pool memory that is registered, at 1 MiB or more. Beyond it, or beyond
	// three quarters of the memlock limit, messages are copied. The default is 1 GiB for the
	// RDMA devices together. On SHM it caps the memory that each reactor lends, by default at 256 MiB.
	MaxPinned int
	// MaxConns is how many connections may be open at once; more are refused. Zero is no limit.
	MaxConns int

	// HandshakeTimeout bounds connecting, and each step of a handshake. The default is 10 s.
	HandshakeTimeout time.Duration
	// MaxHandshakes is how many handshakes the listeners run at once; more wait their turn.
	// The default is 64.
	MaxHandshakes int
	// PeerTimeout is how long a peer may send nothing before its connection fails, which is noticed up to an
	// eighth later. A pause of up to three quarters as long is always survived. The default is 15 s.
	PeerTimeout time.Duration
	// Linger is how long Close waits without progress, and Revoke for the peer's answer. The default is 5 s.
	Linger time.Duration

	// TLS protects the handshake, as client and as server, and all data on the TCP transport.
	// Data on the other transports is not encrypted. An empty ServerName is taken from the
	// address dialled.
	TLS *tls.Config
	// ServerTLS replaces TLS for the endpoint's listeners, and ClientTLS for its dials. A role that has
	// neither its own nor TLS is not secured.
	ServerTLS, ClientTLS *tls.Config
	// PlainTCP lets stream listeners also serve ordinary TCP clients, and DialContext also reach
	// ordinary TCP servers. A client that waits for its server to speak first is accepted 250 ms
	// late, and a server that stays silent on a greeting is reached a second late. It cannot be
	// combined with TLS, which plain peers would bypass.
	PlainTCP bool
	// NetDial makes the connection that a handshake runs on. The default is net.Dialer's.
	NetDial func(ctx context.Context, network, address string) (net.Conn, error)

	// Logger gets the transport chosen for each connection, failed handshakes and connections,
	// and device events; nothing per message. Nil is silent.
	Logger *slog.Logger

	testHooks
}

// testHooks is how package verbenatest replaces what an endpoint runs on.
type testHooks = hooks.Slot

const defaultWindow = 256 << 10

// settings is a Config that has been checked and has its defaults.
type settings struct {
	Config
	selectors   []fabric.Selector
	disabled    disabled
	sharing     shm.Policy
	growWindows bool
	hooks       hooks.Set
}

func newSettings(config *Config) (*settings, error) {
	s := &settings{}
	if config != nil {
		s.Config = *config
	}
	if err := errors.Join(s.readEnvironment(), s.readFabric(), s.readSharing(), s.check()); err != nil {
		return nil, err
	}
	s.hooks = *hooks.Of(&s.Config)
	s.growWindows = s.Window == 0
	s.Reactors = cmp.Or(s.Reactors, 1)
	s.Window = cmp.Or(s.Window, defaultWindow)
	s.MaxMessageSize = cmp.Or(s.MaxMessageSize, MaxMessageSize)
	s.HandshakeTimeout = cmp.Or(s.HandshakeTimeout, 10*time.Second)
	s.MaxHandshakes = cmp.Or(s.MaxHandshakes, 64)
	s.PeerTimeout = cmp.Or(s.PeerTimeout, 15*time.Second)
	s.Linger = cmp.Or(s.Linger, 5*time.Second)
	s.Logger = cmp.Or(s.Logger, slog.New(slog.DiscardHandler))
	if s.NetDial == nil {
		s.NetDial = new(net.Dialer).DialContext
	}
	return s, nil
}

func (s *settings) readEnvironment() (err error) {
	source, text := setting("Config.Transport", string(s.Transport), "VERBENA_TRANSPORT")
	if s.Transport, err = ParseTransport(text); err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	source, text = setting("Config.Devices", s.Devices, "VERBENA_DEVICE")
	if s.selectors, err = fabric.ParseSelectors(text); err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	source, text = setting("Config.Disable", s.Disable, "VERBENA_DISABLE")
	if s.disabled, err = parseDisabled(text); err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	if text = os.Getenv("VERBENA_SPIN"); s.Spin == 0 && strings.TrimSpace(text) != "" {
		spin, err := time.ParseDuration(strings.ToLower(strings.Join(strings.Fields(text), "")))
		if err != nil || spin < 0 {
			return fmt.Errorf("VERBENA_SPIN: invalid duration %q: use a form such as 20us, or 0 for never", text)
		}
		s.Spin = cmp.Or(spin, NoSpin)
	}
	return nil
}

func (s *settings) readFabric() (err error) {
	given := fabric.Settings{TrafficClass: s.TrafficClass, ServiceLevel: s.ServiceLevel}
	given.GIDIndex, given.PKey = s.GIDIndex, s.PKey
	given, err = given.FromEnvironment()
	s.TrafficClass, s.ServiceLevel, s.GIDIndex, s.PKey = given.TrafficClass, given.ServiceLevel, given.GIDIndex, given.PKey
	return err
}

func (s *settings) readSharing() (err error) {
	source, text := setting("Config.SHMUsers", s.SHMUsers, "VERBENA_SHM_USERS")
	if s.sharing.Users, err = shm.ParseUsers(text); err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	source, text = setting("Config.SHMDir", s.SHMDir, "VERBENA_SHM_DIR")
	if text = strings.TrimSpace(text); text == "" {
		return nil
	}
	if s.sharing.Folder, err = filepath.Abs(text); err == nil {
		err = shm.CheckFolder(s.sharing.Folder)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	return nil
}

func (s *settings) waiting() completion.Waiting {
	return completion.Waiting{Spin: s.Spin, BusyPoll: s.BusyPoll}
}

// setting returns a field's value, or else the variable's, with the name of whichever it was.
func setting(field, value, variable string) (source, text string) {
	if value != "" {
		return field, value
	}
	return variable, os.Getenv(variable)
}

func (s *settings) check() error {
	const many, long = 1<<31 - 1, 1000 * time.Hour
	var conflict error
	if s.PlainTCP && cmp.Or(s.TLS, s.ServerTLS, s.ClientTLS) != nil {
		conflict = errors.New("Config.PlainTCP would let peers bypass Config.TLS: set only one")
	}
	return errors.Join(conflict,
		within("ServiceLevel", int(s.ServiceLevel), 0, 15),
		within("Reactors", s.Reactors, 1, 1024),
		within("Window", s.Window, wire.MinWindow, wire.MaxWindow),
		within("MaxMessageSize", s.MaxMessageSize, 1, MaxMessageSize),
		within("MaxPinned", int64(s.MaxPinned), rc.MinPinned, 1<<46),
		within("MaxConns", s.MaxConns, 1, many),
		within("MaxHandshakes", s.MaxHandshakes, 1, many),
		within("HandshakeTimeout", s.HandshakeTimeout, time.Millisecond, long),
		within("PeerTimeout", s.PeerTimeout, 10*time.Millisecond, long),
		within("Linger", s.Linger, time.Millisecond, long),
	)
}

func within[T ~int | ~int64](field string, value, low, high T) error {
	if value != 0 && (value < low || value > high) {
		return fmt.Errorf("%s is %v: use %v to %v, or 0 for the default", "Config."+field, value, low, high)
	}
	return nil
}
