package fabric

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// The ranks of a GID, best first.
const (
	rankOwn       = 0  // RoCE v2 on the socket's address, which is known to reach the peer
	rankNative    = 2  // InfiniBand, or the soft device
	rankSibling   = 2  // RoCE v2 on the interface of the socket's address
	rankIPv4      = 4  // private ranges are as good as any: most fabrics use them
	rankIPv6      = 5  // global or unique local
	rankLinkLocal = 20 // never crosses a router

	penaltyForeign = 4  // the address belongs to another network namespace
	penaltyRoCEv1  = 24 // never crosses a router, and is often not lossless
)

// Candidates queries dev and gives its candidates, best first: those of each active port that is
// selected. Local is the address of the handshake's socket, and may be invalid or on no NIC.
//
// If there is no candidate, the error matches driver.ErrNoDevice and gives each port's reason.
func Candidates(dev driver.Device, selectors []Selector, local netip.Addr) ([]Candidate, error) {
	return candidates(dev, selectors, newHost(local, hostSubnets))
}

// A Restriction is an operator's choice among the addresses of every port. The zero value allows all.
type Restriction struct {
	GIDIndex *int
	PKey     uint16 // names an InfiniBand partition, with or without the bit of a full member
}

// A host is what chooses and ranks a GID, besides the device.
type host struct {
	Restriction
	local   netip.Addr
	subnets func() map[netip.Addr]int // the prefix length of each address of this network namespace
}

// newHost returns a host that calls subnets at most once, and only if a port needs it.
func newHost(local netip.Addr, subnets func() map[netip.Addr]int) host {
	return host{local: local.Unmap().WithZone(""), subnets: sync.OnceValue(subnets)}
}

// hostSubnets is empty if the kernel will not say, which only makes the ranking coarser.
func hostSubnets() map[netip.Addr]int {
	addrs, _ := net.InterfaceAddrs()
	subnets := make(map[netip.Addr]int, len(addrs))
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
			subnets[prefix.Addr()] = prefix.Bits()
		}
	}
	return subnets
}

func candidates(dev driver.Device, selectors []Selector, h host) ([]Candidate, error) {
	attr := dev.Attr()
	if attr.IWARP {
		return nil, &unusableError{attr.Name, "is an iWARP device, which connects only through rdma_cm"}
	}
	var all []Candidate
	var reasons []string
	for n := 1; n <= min(attr.Ports, 255); n++ {
		if !Selected(selectors, attr.Name, uint8(n)) {
			continue
		}
		found, err := h.portCandidates(dev, attr, uint8(n))
		if err != nil {
			reasons = append(reasons, fmt.Sprintf("port %d %v", n, err))
		}
		all = append(all, found...)
	}
	switch {
	case len(all) > 0:
		slices.SortStableFunc(all, byRank)
		return all, nil
	case len(reasons) > 0:
		return nil, &unusableError{attr.Name, strings.Join(reasons, "; ")}
	}
	return nil, &unusableError{attr.Name, fmt.Sprintf("has %d port(s), and none is among %v", attr.Ports, selectors)}
}

// portCandidates returns errors that read on from "port 1".
func (h host) portCandidates(dev driver.Device, attr driver.DeviceAttr, n uint8) ([]Candidate, error) {
	port, err := dev.Port(n)
	if err != nil {
		return nil, fmt.Errorf("cannot be queried: %w", err)
	}
	if port.State < driver.PortActive {
		return nil, fmt.Errorf("is %v", port.State)
	}
	table, err := dev.GIDs(n)
	if err != nil {
		return nil, fmt.Errorf("has an unreadable GID table: %w", err)
	}
	ownInterface := 0
	if i := slices.IndexFunc(table, func(e driver.GIDEntry) bool { return e.GID.Addr() == h.local }); i >= 0 {
		ownInterface = table[i].IfIndex
	}
	partitions, err := h.partitions(dev, n, port.LinkLayer)
	if err != nil {
		return nil, err
	}
	var found []Candidate
	err = errors.New("none has the GID index that is set")
	for _, entry := range table {
		if h.GIDIndex != nil && entry.Index != *h.GIDIndex {
			continue
		}
		c := Candidate{
			Device: attr.Name, Port: n, LinkLayer: port.LinkLayer, LID: port.LID, MTU: port.MTU, Gbps: port.Gbps,
			GID: entry.GID, GIDIndex: entry.Index, GIDType: entry.Type,
			Reads: min(attr.MaxReadsIn, attr.MaxReadsOut, maxReads), Rank: rankNative,
			LIDOnly: port.LinkLayer == driver.LinkInfiniBand && !port.NeedsGRH, Partitions: partitions,
		}
		if port.LinkLayer == driver.LinkEthernet {
			c.Prefix = h.subnets()[c.GID.Addr()]
			c.Rank = h.rank(c, ownInterface != 0 && entry.IfIndex == ownInterface)
		}
		if err = c.Validate(); err != nil {
			continue
		}
		if port.LinkLayer != driver.LinkEthernet {
			return []Candidate{c}, nil // further GIDs are aliases of the first
		}
		found = append(found, c)
	}
	switch {
	case len(table) == 0:
		return nil, errors.New("has an empty GID table")
	case len(found) == 0:
		return nil, fmt.Errorf("has no usable GID among %s: %w", describe(table), err)
	}
	return found, nil
}

func (h host) partitions(dev driver.Device, port uint8, link driver.LinkLayer) (Partitions, error) {
	if link != driver.LinkInfiniBand {
		return Partitions{}, nil
	}
	table, err := dev.PKeys(port)
	if err != nil {
		return Partitions{}, fmt.Errorf("has an unreadable partition key table: %w", err)
	}
	found := partitionsOf(table, h.PKey)
	if all := partitionsOf(table, 0); found.count == 0 && h.PKey != 0 {
		return found, fmt.Errorf("is not in the partition %#04x that is set, and has the keys %#04x", h.PKey, all.list())
	}
	return found, nil
}

func (h host) rank(c Candidate, onOwnInterface bool) int {
	addr := c.GID.Addr()
	var rank int
	switch {
	case addr == h.local:
		rank = rankOwn
	case addr.IsLinkLocalUnicast():
		rank = rankLinkLocal
	case onOwnInterface:
		rank = rankSibling
	case addr.Is4():
		rank = rankIPv4
	default:
		rank = rankIPv6
	}
	if c.Prefix == 0 && rank != rankOwn {
		rank += penaltyForeign
	}
	if c.GIDType != driver.GIDRoCEv2 {
		rank += penaltyRoCEv1
	}
	return rank
}

func describe(table []driver.GIDEntry) string {
	entries := make([]string, len(table))
	for i, e := range table {
		entries[i] = fmt.Sprintf("%d %v (%v)", e.Index, e.GID.Addr(), e.Type)
	}
	return "[" + strings.Join(entries, ", ") + "]"
}

func byRank(a, b Candidate) int { return cmp.Compare(a.Rank, b.Rank) }
