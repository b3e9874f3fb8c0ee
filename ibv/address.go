package ibv

import (
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/names"
)

// A GID is the global address of a port.
type GID [16]byte

// Addr is the GID as an IP address, unmapped if it holds an IPv4 one.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

func (g GID) String() string { return netip.AddrFrom16(g).String() }

// MarshalText writes the GID as an IPv6 address.
func (g GID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText reads an IPv6 or IPv4 address.
func (g *GID) UnmarshalText(text []byte) error {
	addr, err := netip.ParseAddr(string(text))
	if err != nil {
		return fmt.Errorf("GID: %w", err)
	}
	*g = addr.As16()
	return nil
}

// GIDType is the protocol that a GID table entry selects.
type GIDType uint8

// The GID types.
const (
	GIDInfiniBand GIDType = iota
	GIDRoCEv1
	GIDRoCEv2
)

func (t GIDType) String() string {
	return names.OfValue(t, []string{"InfiniBand", "RoCE v1", "RoCE v2"})
}

// An Address is the path to a remote port, as struct ibv_ah_attr is.
type Address struct {
	Port         uint8  // local
	LID          uint16 // remote
	ServiceLevel uint8
	Global       bool // whether the fields below apply; RoCE and the soft device need it
	GID          GID  // remote
	SourceIndex  int  // in the local GID table
	HopLimit     uint8
	TrafficClass uint8
	FlowLabel    uint32
	// StaticRate limits the rate towards a slower port, as enum ibv_rate does; 0 is the port's own.
	StaticRate uint8
	// PathBits choose among the local port's LIDs, if it has several.
	PathBits uint8
}
