package channel

import (
	"fmt"
	"strings"
)

// A Transport is a way to carry a connection.
type Transport string

// The transports, best first.
const (
	// Auto takes the best transport that works.
	Auto Transport = "auto"
	// SHM is shared memory, between processes of one host. Across network namespaces it needs
	// Config.SHMDir, and across users Config.SHMUsers.
	SHM Transport = "shm"
	// RDMA is an InfiniBand or RoCE device at each end.
	RDMA Transport = "rdma"
	// TCP is the connection that the handshake ran on.
	TCP Transport = "tcp"
)

// ParseTransport reads a transport's name in any case. The empty string is Auto.
func ParseTransport(name string) (Transport, error) {
	switch t := Transport(strings.ToLower(strings.TrimSpace(name))); t {
	case "":
		return Auto, nil
	case Auto, SHM, RDMA, TCP:
		return t, nil
	}
	return "", fmt.Errorf("unknown transport %q: use auto, rdma, shm or tcp", name)
}

// A Choice says what carries a connection, and why.
type Choice struct {
	Transport Transport

	// These describe the local end of the first rail on the RDMA transport, and are zero on the others.
	Device    string
	Port      int
	LinkLayer string
	GID       string // written as an IP address
	MTU       int    // the smaller of the two ports', unless it was lowered
	// MTULowered says that the path between the ports has lost packets of their own MTU.
	MTULowered bool

	// Rails has each pair of ports that the connection uses or has tried, with the first one first.
	Rails []Rail

	// PassedOver has the transports that rank higher, best first.
	PassedOver []Rejection
}

// A Rejection says why a transport was not used.
type Rejection struct {
	Transport Transport
	Err       error
}

// String gives the choice on one line.
func (c Choice) String() string {
	var text strings.Builder
	text.WriteString(string(c.Transport))
	if c.Device != "" {
		fmt.Fprintf(&text, " on %s:%d (%s, GID %s, MTU %d)", c.Device, c.Port, c.LinkLayer, c.GID, c.MTU)
	}
	if c.MTULowered {
		text.WriteString("; the path loses larger packets")
	}
	for _, r := range c.PassedOver {
		fmt.Fprintf(&text, "; not %s: %v", r.Transport, r.Err)
	}
	return text.String()
}
