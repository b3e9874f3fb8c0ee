package drivertest

import (
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func (p *pair) quirk(q driver.Quirk) bool { return p.a.dev.Attr().Quirks.Has(q) }

func (p *pair) hasSRQ() bool { return p.a.dev.Attr().MaxSRQDepth > 0 }

// types gives those of wanted that the device has, and checks that it refuses the rest.
func (p *pair) types(wanted ...driver.QPType) []driver.QPType {
	return slices.DeleteFunc(slices.Clone(wanted), func(typ driver.QPType) bool {
		if !p.a.dev.Attr().Quirks.Lacks(typ) {
			return false
		}
		_, err := p.a.pd.CreateQP(p.a.newEnd(typ).config)
		p.ErrorIs(err, syscall.EOPNOTSUPP, "%v", typ)
		return true
	})
}

// withType makes a case that, on a device without the type, expects its refusal.
func withType(typ driver.QPType, run func(*pair)) func(*pair) {
	return func(p *pair) {
		if len(p.types(typ)) > 0 {
			run(p)
		}
	}
}

// withSRQ makes a case that, on a device without shared receive queues, expects their refusal.
func withSRQ(run func(*pair)) func(*pair) {
	return func(p *pair) {
		if p.hasSRQ() {
			run(p)
			return
		}
		_, err := p.a.pd.CreateSRQ(driver.SRQConfig{Depth: 1, MaxSGE: 1})
		p.ErrorIs(err, syscall.EOPNOTSUPP)
	}
}

// withInline makes a case that, on a device without inline sends, expects their refusal.
func withInline(run func(*pair)) func(*pair) {
	return func(p *pair) {
		if !p.quirk(driver.QuirkNoInline) {
			run(p)
			return
		}
		e := p.a.newEnd(driver.RC)
		p.Zero(e.create().qp.Caps().Inline)
		e.config.Caps.Inline = 1
		_, err := e.pd.CreateQP(e.config)
		p.ErrorIs(err, syscall.EINVAL)
	}
}

// inlined moves the payload of wr, which is length bytes at offset, into the request if the queue
// pair has room for it.
func (e *end) inlined(wr driver.SendWR, offset, length int) driver.SendWR {
	if wr.SGEs = e.at(offset, length); length <= e.qp.Caps().Inline {
		wr.Flags, wr.SGEs, wr.Data = wr.Flags|driver.Inline, nil, e.mem[offset:][:length]
	}
	return wr
}
