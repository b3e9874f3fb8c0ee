//go:build !linux

package tcp

import (
	"errors"
	"net"
	"time"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/packet"
)

// A Shard cannot be opened here.
type Shard struct{ packet.Shard }

// A Link cannot be made here.
type Link struct{ packet.Link }

// Open fails.
func Open(packet.Config) (*Shard, error) { return nil, errors.ErrUnsupported }

// NewLink returns nil.
func (*Shard) NewLink(bool) *Link { return nil }

// Start fails.
func (*Link) Start(transport.Handler) error { return errors.ErrUnsupported }

// TakeSocket fails.
func (*Link) TakeSocket(net.Conn) error { return errors.ErrUnsupported }

type watchdog struct{}

func (*watchdog) tick(*net.TCPConn, time.Duration) {}
