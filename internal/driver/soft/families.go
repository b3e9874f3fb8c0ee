package soft

import "github.com/verbena-rdma/verbena/internal/driver"

// A Family is a line of NICs that a context can play.
type Family struct {
	Name string
	// Play is an edit for [Faults.Describe]. It leaves the name, link layer, speed and MTU alone.
	Play func(*Model)
}

// Families are played with the quirks that their providers have in any release of rdma-core. A limit
// that a card's firmware decides, and so no source states, is an assumption and is marked as one.
var Families = []Family{
	{"mlx5", card{
		provider: "mlx5", purges: true,
		has:   driver.CapAtomics | soundWindows | driver.CapExtendedQP | driver.CapMulticast,
		depth: 32768, srqDepth: 32767, cqEntries: 1<<22 - 1, sges: 30, inline: maxInline, readsIn: 16, readsOut: 16, // assumed
	}.play},
	{"broadcom", card{
		provider: "bnxt_re", purges: true,
		has:  driver.CapAtomics | driver.CapExtendedQP,
		sges: 6, inline: 96, readsIn: 126, readsOut: 126,
		depth: 32768, srqDepth: 32767, cqEntries: 1<<20 - 1, // assumed
	}.play},
	{"intel", card{ // the E810, in RoCE mode and with Linux's own driver
		provider: "irdma", purges: true,
		has:   driver.CapMulticast,
		depth: 4063, cqEntries: 1<<20 - 2, sges: 13, inline: 101, readsIn: 127, readsOut: 255,
	}.play},
	{"amd", card{
		provider: "ionic", purges: true,
		has:  driver.CapAtomics | soundWindows | driver.CapExtendedQP,
		sges: 8, readsIn: 16, readsOut: 16,
		depth: 65535, cqEntries: 65435, inline: 224, // assumed
	}.play},
	{"azure", card{ // a CQ is no longer than a work queue
		provider: "mana", purges: true,
		has:   soundWindows,
		depth: 4096, cqEntries: 4096, sges: 15, readsIn: 16, readsOut: 16, // assumed
	}.play},
}

const soundWindows = driver.CapWindows | driver.CapWindowBounds | driver.CapPipelinedBinds

// A card is what a family reports, before its quirks are taken into account.
type card struct {
	provider                   string
	has                        driver.Capability
	depth, srqDepth, cqEntries int
	sges, inline               int
	readsIn, readsOut          int
	purges                     bool // as Model.PurgeCompletions
}

func (c card) play(m *Model) {
	a := &m.Attr
	a.Provider, a.Quirks = c.provider, driver.QuirksOf(c.provider, driver.Release{})
	a.Capabilities = c.has &^ a.Quirks.Withheld()
	a.MaxQPDepth, a.MaxCQEntries, a.MaxSGE = c.depth, c.cqEntries, c.sges
	a.MaxReadsIn, a.MaxReadsOut = c.readsIn, c.readsOut
	a.MaxSRQDepth, a.MaxSRQSGE = c.srqDepth, min(c.sges, c.srqDepth)
	if !c.has.Has(driver.CapMulticast) {
		a.MaxMulticastSets = 0
	}
	m.MaxInline, m.PurgeCompletions = c.inline, c.purges
	if a.Quirks.Has(driver.QuirkNoInline) {
		m.MaxInline = 0
	}
}
