package verbenatest

import (
	"fmt"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/hooks"
)

// A Host plays a machine with several NICs, each of which can fail by itself. Every NIC reaches every
// other, on any Host.
type Host struct {
	// NICs has the faults of the devices soft0, soft1 and so on.
	NICs   []*Faults
	driver soft.Host
}

// NewHost returns a host with this many NICs.
func NewHost(nics int) *Host {
	h := &Host{NICs: make([]*Faults, nics)}
	boards := make([]*soft.Faults, nics)
	for i := range nics {
		h.NICs[i] = new(Faults)
		boards[i] = &h.NICs[i].board
	}
	h.driver = soft.NewHost(boards...)
	return h
}

// Apply returns a copy of config, which may be nil, whose endpoints run on h. Endpoints on two hosts share no
// memory, so they connect by RDMA while they can.
func (h *Host) Apply(config *channel.Config) *channel.Config {
	var applied channel.Config
	if config != nil {
		applied = *config
	}
	*hooks.Of(&applied) = hooks.Set{RDMA: h.driver, Host: fmt.Sprintf("%p", h)}
	return &applied
}
