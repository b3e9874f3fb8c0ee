package fabric

import (
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Candidate is one address at which a host can be reached. It travels in the handshake.
type Candidate struct {
	Device    string           `json:"dev"`
	Port      uint8            `json:"port"`
	LinkLayer driver.LinkLayer `json:"link"`
	GID       driver.GID       `json:"gid"`
	GIDIndex  int              `json:"idx"`
	GIDType   driver.GIDType   `json:"type"`
	LID       uint16           `json:"lid,omitempty"`
	MTU       int              `json:"mtu"`
	Prefix    int              `json:"pfx,omitempty"`  // bits in the subnet of GID.Addr(); 0 if unknown
	Reads     int              `json:"reads"`          // the lower of the device's two read limits
	Rank      int              `json:"rank"`           // lower is better
	Gbps      float64          `json:"gbps,omitempty"` // the port's speed; 0 if unknown
	Far       bool             `json:"far,omitempty"`  // the process runs on none of the device's local CPUs

	// These are for InfiniBand.
	LIDOnly    bool       `json:"lidOnly,omitempty"` // the port needs no global header within its subnet
	Partitions Partitions `json:"pkeys,omitzero"`
}

// MaxCandidates is how many candidates a host offers at most.
const MaxCandidates = 16

// Bounds on a candidate's fields.
const (
	maxGIDIndex = 255 // an address vector holds the index in one byte
	maxReads    = 255
	maxRank     = 255
	maxUnicast  = 0xbfff // the highest LID of a port
)

func (c Candidate) String() string {
	switch c.LinkLayer {
	case driver.LinkEthernet:
		return fmt.Sprintf("%s:%d (%v, GID %d %v, MTU %d)", c.Device, c.Port, c.GIDType, c.GIDIndex, c.GID.Addr(), c.MTU)
	case driver.LinkInfiniBand:
		return fmt.Sprintf("%s:%d (InfiniBand, LID %d, MTU %d)", c.Device, c.Port, c.LID, c.MTU)
	}
	return fmt.Sprintf("%s:%d (%v, MTU %d)", c.Device, c.Port, c.LinkLayer, c.MTU)
}

// Validate checks a candidate that a peer sent.
func (c Candidate) Validate() error {
	var field string
	var value int
	switch {
	case !validName(c.Device):
		return fmt.Errorf("candidate has the invalid device name %.64q", c.Device)
	case !unicast(c.GID) && c.LinkLayer != driver.LinkSoft:
		return fmt.Errorf("candidate %s has the invalid GID %v", c.Device, c.GID)
	case c.Port == 0:
		field = "port"
	case c.LinkLayer < driver.LinkInfiniBand || c.LinkLayer > driver.LinkSoft:
		field, value = "link layer", int(c.LinkLayer)
	case c.GIDType > driver.GIDRoCEv2:
		field, value = "GID type", int(c.GIDType)
	case c.GIDIndex < 0 || c.GIDIndex > maxGIDIndex:
		field, value = "GID index", c.GIDIndex
	case c.LinkLayer == driver.LinkInfiniBand && (c.LID == 0 || c.LID > maxUnicast):
		field, value = "LID", int(c.LID)
	case !ValidMTU(c.MTU):
		field, value = "MTU", c.MTU
	case c.Prefix < 0 || c.Prefix > c.GID.Addr().BitLen():
		field, value = "prefix length", c.Prefix
	case c.Reads < 0 || c.Reads > maxReads:
		field, value = "read limit", c.Reads
	case c.Rank < 0 || c.Rank > maxRank:
		field, value = "rank", c.Rank
	default:
		return nil
	}
	return fmt.Errorf("candidate %s has the invalid %s %d", c.Device, field, value)
}

// ValidMTU reports whether a queue pair can have this MTU.
func ValidMTU(mtu int) bool { return mtu >= 256 && mtu <= 4096 && mtu&(mtu-1) == 0 }

func unicast(gid driver.GID) bool {
	addr := gid.Addr()
	// The kernel fills a slot that has no interface identifier yet with the bare prefix.
	return !addr.IsUnspecified() && !addr.IsMulticast() && gid != driver.GID{0xfe, 0x80}
}

// A devicePort is one port of one device.
type devicePort struct {
	device string
	port   uint8
}

func (c Candidate) devicePort() devicePort { return devicePort{c.Device, c.Port} }

// SamePort reports whether two addresses of one host are on the same port.
func (c Candidate) SamePort(other Candidate) bool { return c.devicePort() == other.devicePort() }

// Speed is that of the path between two ports, in Gb/s, or 0 if it is unknown. Whatever a peer claims,
// it lies between 0 and the speed of our own port.
func Speed(a, b Candidate) float64 { return max(min(a.Gbps, b.Gbps), 0) }

// A family is a set of addresses that can exchange packets, given a route.
type family struct {
	link      driver.LinkLayer
	version   driver.GIDType
	ipv4      bool
	linkLocal bool
	loopback  bool
}

func (c Candidate) family() family {
	if c.LinkLayer != driver.LinkEthernet {
		return family{link: c.LinkLayer}
	}
	addr := c.GID.Addr()
	return family{c.LinkLayer, c.GIDType, addr.Is4(), addr.IsLinkLocalUnicast(), addr.IsLoopback()}
}

// CanReach reports whether the two addresses could exchange packets, given a route. The zero
// Candidate reaches nothing.
func (c Candidate) CanReach(other Candidate) bool {
	return c != Candidate{} && c.family() == other.family()
}

// onSubnet reports whether other is known to be on c's subnet.
func (c Candidate) onSubnet(other Candidate) bool {
	return c.Prefix > 0 && netip.PrefixFrom(c.GID.Addr(), c.Prefix).Contains(other.GID.Addr())
}

// hopLimit becomes the IP time to live, so it must outlast a routed fabric.
const hopLimit = 64

// Address is the path from local to remote.
func Address(local, remote Candidate, trafficClass, serviceLevel uint8) driver.Address {
	address := driver.Address{Port: local.Port, LID: remote.LID, ServiceLevel: serviceLevel}
	sameSubnet := [8]byte(local.GID[:]) == [8]byte(remote.GID[:])
	if local.LinkLayer == driver.LinkInfiniBand && (remote.GID == driver.GID{} || local.LIDOnly && remote.LIDOnly && sameSubnet) {
		return address
	}
	// Also within an InfiniBand subnet, unless both ports say otherwise: a virtual one may share its LID.
	address.Global = true
	address.GID = remote.GID
	address.SourceIndex = local.GIDIndex
	address.HopLimit = hopLimit
	address.TrafficClass = trafficClass
	return address
}
