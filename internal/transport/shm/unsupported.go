//go:build !linux

package shm

import (
	"errors"
	"net"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Shard cannot be opened here.
type Shard struct{ packet.Shard }

// A Link cannot be made here.
type Link struct{ packet.Link }

// Open fails.
func Open(packet.Config, Policy, int) (*Shard, error) { return nil, errors.ErrUnsupported }

// CheckFolder fails.
func CheckFolder(string) error { return errors.ErrUnsupported }

// Listen fails.
func (*Shard) Listen() ([]byte, error) { return nil, errors.ErrUnsupported }

// Dial fails.
func (*Shard) Dial(_, _ []byte, _ bool) (*Link, error) { return nil, errors.ErrUnsupported }

// Accept fails.
func (*Shard) Accept(*wire.Join, []byte, bool) (*Link, error) { return nil, errors.ErrUnsupported }

// Join is nil.
func (*Link) Join() *wire.Join { return nil }

// Start fails.
func (*Link) Start(transport.Handler) error { return errors.ErrUnsupported }

// TakeSocket fails.
func (*Link) TakeSocket(net.Conn) error { return errors.ErrUnsupported }
