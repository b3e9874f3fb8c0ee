// Package handshake takes a new socket to the agreed parameters of a connection.
//
// [Client] and [Server] run the two sides. The client speaks first at every stage:
//
//  1. The greetings settle the protocol version, or show that the peer is a plain TCP program.
//  2. The TLS handshake runs, if TLS is configured.
//  3. The hellos say what each side offers.
//  4. Attempts try one path after another, until one works on both sides.
//
// What needs no answer shares a write with what follows. So a native transport without TLS takes one round
// trip on tcp, and two on shm.
//
// The package opens no device. It asks a [Backend] for the host's RDMA addresses, and for the
// local end of each [Attempt]. docs/protocol.md describes the bytes.
package handshake

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Config says what one side offers and requires.
type Config struct {
	// Stream says that the connection carries bytes rather than messages. The peer must say the same.
	Stream bool
	// PlainTCP lets the peer of a stream be an ordinary TCP program.
	PlainTCP bool
	// TLS protects everything after the greetings. Nil is no TLS.
	TLS *tls.Config
	// Timeout bounds each wait for the peer. It must be positive.
	Timeout time.Duration

	// Only restricts this side to one transport. The empty name allows all.
	Only wire.Transport
	// Limits and Host are what the hello says of this side.
	Limits Limits
	Host   Host
	// Features are the optional features that this side implements.
	Features wire.Features
	// Folder says that this side has a folder in which to meet peers that seem to be on other hosts.
	Folder bool
	// Start is where credit begins on a native transport. Zero is a random number.
	Start uint32
	// History is what a client has learnt of paths in earlier handshakes. It may be nil.
	History *History
	// MaxVersion is the newest version to speak. Zero is wire.MaxVersion.
	MaxVersion wire.Version
}

func (c *Config) allows(transport wire.Transport) bool { return c.Only == "" || c.Only == transport }

// Limits say how much a side receives, in bytes.
type Limits struct {
	Window     int // its first credit window
	MaxMessage int // the longest payload; a peer's may exceed wire.MaxMessage
}

// A Backend provides the transports to one handshake, which calls it from one goroutine.
type Backend interface {
	// Candidates lists the host's RDMA addresses, best first for a socket whose own address is
	// local, or says why there is none. The handshake does not change the list.
	Candidates(local netip.Addr) ([]fabric.Candidate, error)
	// InvalidateCandidates is called when an attempt on RDMA has failed, since the list may have
	// been out of date.
	InvalidateCandidates()
	// Prepare makes the local end of a path. If it fails, it leaves nothing to discard.
	Prepare(Path) (Attempt, error)

	// These are called only if Config.Features has a native transport.

	// Meeting says where a client can pass shared memory to this server.
	Meeting() ([]byte, error)
	// PrepareNative is Prepare for a native transport, whose frames may arrive at once. Only a server on
	// shm is given a Join.
	PrepareNative(Path, *wire.Join) (NativeAttempt, error)
}

// A Path is one way to carry the connection, with the terms that the hellos have settled.
type Path struct {
	Transport wire.Transport
	// Local and Remote are the two ends on RDMA, and are zero on the other transports.
	Local, Remote fabric.Candidate
	// MaxMTU, unless it is 0, is lower than what the ports say.
	MaxMTU int
	// Rails is nil unless the connection may use other pairs of ports too.
	Rails *Rails

	Version  wire.Version
	Features wire.Features // those that both sides offer; none in version 1
	Peer     Limits

	// These come from the hellos, for a native transport. Of each Attach only Nonce and Start are set.
	Ours, Theirs wire.Attach
	Meeting      []byte // the server's
}

// Rails is what a connection needs to make further queue pairs.
type Rails struct {
	Client       bool // this side chooses them
	Ours, Theirs []fabric.Candidate
}

// MTU is that of a connection on RDMA.
func (p *Path) MTU() int { return min(p.Local.MTU, p.Remote.MTU, cmp.Or(p.MaxMTU, p.Local.MTU)) }

// mayStepDown reports whether a client that has failed on the path may try it again with a lower MTU.
func (p *Path) mayStepDown() bool {
	return p.Transport == wire.RDMA && p.Features.Has(wire.FeatureShortProbe) && p.MTU() > leastMTU
}

// native reports whether both sides can carry the path without a queue pair.
func (p *Path) native() bool {
	return p.Transport == wire.SHM && p.Features.Has(wire.FeatureNativeSHM) || p.Transport == wire.TCP && p.Features.Has(wire.FeatureNativeTCP)
}

// An End is the local end of a path. The handshake either returns it in its Result or calls Discard, once.
type End interface {
	// Discard frees this end without a word to the peer.
	Discard(cause error)
}

// A NativeAttempt is the local end of a path on a native transport.
type NativeAttempt interface {
	End
	// Join is what a client on shm asks of the server.
	Join() *wire.Join
}

// An Attempt is a queue pair that is being tried. The handshake calls Attach, Connect
// and Probe in that order, and begins Connect or Probe only when the call before it has succeeded on
// both sides.
type Attempt interface {
	End
	// Attach describes this end to the peer.
	Attach() *wire.Attach
	// Connect joins this end to the peer's. Frames may arrive from then on.
	Connect(theirs *wire.Attach) error
	// Probe sends a probe frame and waits for the peer's, or until ctx ends. It is not called on TCP.
	// Unless fullWait is 0, it bounds the wait for full probes once short ones have crossed.
	Probe(ctx context.Context, fullWait time.Duration) error
}

// A Result is the outcome of a handshake that succeeded. The caller owns its Socket and Attempt.
type Result struct {
	// Socket has no deadline, and the handshake has read nothing from it beyond its own steps. It
	// is the TLS connection if TLS is in use and the transport is TCP, and otherwise the bare socket.
	Socket net.Conn
	// Proxied says that something may stand between the two ends of Socket, and that the peer ignores bytes on it
	// which no transport uses.
	Proxied bool
	// Plain says that the client is an ordinary TCP program. Socket then yields all that the
	// client has sent, and the fields below are zero.
	Plain bool

	// Attempt is the one that worked, and Path is what it was prepared for.
	Attempt End
	Path    Path
	// PassedOver has the transports that rank higher, best first.
	PassedOver []Rejection
	// TLS is nil without TLS.
	TLS *tls.ConnectionState
}

// A Rejection says why a transport was not used.
type Rejection struct {
	Transport wire.Transport
	Err       error
}
