package channel

import (
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/transport/bond"
)

// A Rail is a connection's use of one pair of NIC ports.
type Rail struct {
	// Local and Remote name the ports, as in "mlx5_0:1".
	Local, Remote string
	// Gbps is the speed of the slower port, or 0 if that is unknown.
	Gbps float64
	Up   bool
	// Ordered says that this end's messages travel here. Bulk data travels on every rail that is up.
	Ordered bool
	// Err says why the rail is not up. It is nil during the first attempt to make it.
	Err error
	// Bytes counts what this end has sent, read or written here, less messages of up to 256 bytes. A large
	// message counts at its receiver, which reads it.
	Bytes uint64
}

// RailStats counts the rails of one local port.
type RailStats struct {
	// Port is named as in "mlx5_0:1".
	Port string
	// Up and Down count the rails of open connections. One that is down has failed, and will be tried again.
	Up, Down int
	// Bytes adds up Rail.Bytes, and includes connections that have been closed.
	Bytes uint64
}

func portName(c fabric.Candidate) string { return fmt.Sprintf("%s:%d", c.Device, c.Port) }

func railOf(s bond.RailStatus) Rail {
	return Rail{
		Local: portName(s.Local), Remote: portName(s.Remote), Gbps: fabric.Speed(s.Local, s.Remote),
		Up: s.Up, Ordered: s.Carrier, Err: s.Cause, Bytes: s.Bytes,
	}
}

func (c *Conn) rails() (rails []Rail) {
	if c.bond != nil {
		for _, status := range c.bond.Status() {
			rails = append(rails, railOf(status))
		}
	}
	return rails
}

// addRails adds a connection's rails to the counts of their ports.
func addRails(ports []RailStats, rails []Rail, open bool) []RailStats {
	for _, rail := range rails {
		i, found := slices.BinarySearchFunc(ports, rail.Local, func(s RailStats, port string) int { return strings.Compare(s.Port, port) })
		if !found {
			ports = slices.Insert(ports, i, RailStats{Port: rail.Local})
		}
		ports[i].Bytes += rail.Bytes
		if open && rail.Up {
			ports[i].Up++
		} else if open && rail.Err != nil {
			ports[i].Down++
		}
	}
	return ports
}

// railChanged is called under a connection's lock, where the user's log handler must not run.
func (ep *Endpoint) railChanged(local, remote net.Addr, status bond.RailStatus) {
	rail := railOf(status)
	go func() {
		logger := ep.settings.Logger.With("local", local, "remote", remote, "port", rail.Local, "peerPort", rail.Remote)
		if rail.Up {
			logger.Info("verbena: rail up")
		} else {
			logger.Warn("verbena: rail failed, and the connection goes on", "error", rail.Err)
		}
	}()
}
