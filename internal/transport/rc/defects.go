package rc

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
	"github.com/verbena-rdma/verbena/internal/hardware"
)

// defects remembers what each NIC has failed at, so that an endpoint tries it out only once.
type defects struct {
	mu     sync.Mutex // held across a trial
	byName map[string]hardware.Defects
}

// of tries out the features that c would use, unless that has been done.
func (d *defects) of(c *deviceContext, address fabric.Candidate) hardware.Defects {
	d.mu.Lock()
	defer d.mu.Unlock()
	found, known := d.byName[c.name]
	if !known || found.Untried {
		if d.byName == nil {
			d.byName = map[string]hardware.Defects{}
		}
		found = c.prove(address)
		d.byName[c.name] = found
	}
	return found
}

func (c *deviceContext) prove(address fabric.Candidate) hardware.Defects {
	config := &c.shard.owner.config
	pkeyIndex, _ := fabric.PKeyIndex(address, address) // a limited member cannot reach itself, and proves less
	found, unfreed := hardware.Prove(c.device, hardware.Trial{
		Path: fabric.Address(address, address, config.TrafficClass, config.ServiceLevel), PKeyIndex: pkeyIndex, MTU: address.MTU,
		Inline: c.sizes.inline, Windows: c.attr.Capabilities.Has(driver.CapWindows),
	})
	config.Report(unfreed)
	for feature, err := range map[string]error{"inline": found.Inline, "windows": found.Windows} {
		if err != nil { // the logger is the user's code, so it runs under no lock
			go config.Logger.Warn("verbena: a feature of the device does not work, and will not be used", "device", c.name, "feature", feature, "error", err)
		}
	}
	return found
}

func (c *deviceContext) doWithout(found hardware.Defects) {
	if found.Inline != nil {
		c.sizes.inline = 0
	}
	if found.Windows != nil {
		c.attr.Capabilities &^= driver.CapWindows
	}
}
