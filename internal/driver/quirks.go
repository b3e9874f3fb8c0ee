package driver

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/names"
)

// Quirk is a set of the faults and gaps of a provider that no query reveals.
type Quirk uint32

// The quirks. [KnownQuirks] says who has them, and why.
const (
	// QuirkLosesSRQReceives means that a shared receive which a failing queue pair had taken may
	// never complete, so its buffer is never returned.
	QuirkLosesSRQReceives Quirk = 1 << iota
	// QuirkNoRC and the next two mean that CreateQP refuses the type with EOPNOTSUPP.
	QuirkNoRC
	QuirkNoUC
	QuirkNoUD
	// QuirkNoInline means that CreateQP grants no inline bytes, and refuses any with EINVAL.
	QuirkNoInline
	// QuirkNoBuilders withholds CapExtendedQP, and the operations that need it.
	QuirkNoBuilders
	// QuirkNoBinds withholds CapWindows.
	QuirkNoBinds
	// QuirkNoReset means that Modify refuses StateReset with EOPNOTSUPP.
	QuirkNoReset
	// QuirkRefusesLatePosts means that a post to a failed queue pair is refused with EINVAL, and
	// not flushed.
	QuirkRefusesLatePosts
	// QuirkUnboundedWindows withholds CapWindowBounds.
	QuirkUnboundedWindows
	// QuirkRepeatsBinds withholds CapPipelinedBinds.
	QuirkRepeatsBinds
	// QuirkBuildsOneRange means that a request with several ranges is posted the classic way.
	QuirkBuildsOneRange
	// QuirkBuildersFailLate means that the builders have queued a list for which they report an error.
	QuirkBuildersFailLate
	// QuirkKernelInvalidateFlag means that completions mark an invalidation with the kernel's flag.
	QuirkKernelInvalidateFlag
)

var quirkNames = []string{
	"loses-srq-receives", "no-rc", "no-uc", "no-ud", "no-inline", "no-builders", "no-binds", "no-reset",
	"refuses-late-posts", "unbounded-windows", "repeats-binds", "builds-one-range", "builders-fail-late",
	"kernel-invalidate-flag",
}

// Has reports whether q holds all of want.
func (q Quirk) Has(want Quirk) bool { return q&want == want }

func (q Quirk) String() string { return names.OfBits(uint32(q), quirkNames) }

// A KnownQuirk is one quirk of one provider.
type KnownQuirk struct {
	Provider string
	Quirk    Quirk
	// Releases says which releases of rdma-core have it. A quirk that is not mended in any is applied
	// to all, since makers ship newer providers beside an older libibverbs.
	Releases string
	Reason   string

	affects func(Release) bool // nil for all
}

// KnownQuirks is the one table of quirks. docs/hardware.md repeats it for users.
var KnownQuirks = []KnownQuirk{
	{
		Provider: "bnxt_re", Quirk: QuirkNoBuilders, Releases: "56 and later",
		Reason: "its builders write the opcode and flags of only the last request in a list",
	},
	{
		Provider: "bnxt_re", Quirk: QuirkNoInline, affects: corruptsPushedSends,
		Releases: "47.0 to 56.0, but for 47.6, 48.5, 49.5, 50.4, 51.4, 52.3, 53.3, 54.2, 55.1 and later updates of each",
		Reason:   "it corrupts the short inline sends that it pushes to the card",
	},
	{
		Provider: "bnxt_re", Quirk: QuirkLosesSRQReceives, Releases: "all",
		Reason: "it reports no completion for a shared receive that the card flushes",
	},
	{Provider: "bnxt_re", Quirk: QuirkNoUC, Releases: "all", Reason: "it has no unreliable connections"},
	{Provider: "efa", Quirk: QuirkNoRC, Releases: "all", Reason: "EFA has no reliable connections"},
	{Provider: "efa", Quirk: QuirkNoUC, Releases: "all", Reason: "it has no unreliable connections"},
	{Provider: "ionic", Quirk: QuirkNoUC, Releases: "all", Reason: "it has no unreliable connections"},
	{
		Provider: "irdma", Quirk: QuirkNoReset, Releases: "all",
		Reason: "the kernel's driver takes RESET for ERR, which a queue pair never leaves",
	},
	{Provider: "irdma", Quirk: QuirkNoUC, Releases: "all", Reason: "it has no unreliable connections"},
	{
		Provider: "mana", Quirk: QuirkNoInline, Releases: "all",
		Reason: "it ignores the inline flag, and has the card read the bytes with a key that they lack",
	},
	{
		Provider: "mana", Quirk: QuirkNoBinds, Releases: "63 and later",
		Reason: "it allocates memory windows, but cannot bind them",
	},
	{
		Provider: "mana", Quirk: QuirkRefusesLatePosts, Releases: "all",
		Reason: "it refuses a post to a failed queue pair, which other providers flush",
	},
	{Provider: "mana", Quirk: QuirkNoUC, Releases: "all", Reason: "it has no unreliable connections"},
	{Provider: "mana", Quirk: QuirkNoUD, Releases: "all", Reason: "it has no datagrams"},
	{
		Provider: "rxe", Quirk: QuirkUnboundedWindows, Releases: "all",
		Reason: "the kernel checks an access through a window only against the region under it",
	},
	{
		Provider: "rxe", Quirk: QuirkRepeatsBinds, Releases: "all",
		Reason: "the kernel repeats a bind when it retransmits a request before it, and the repeat fails",
	},
	{
		Provider: "rxe", Quirk: QuirkBuildsOneRange, Releases: "before 64", affects: func(r Release) bool { return r.Major < 64 },
		Reason: "its builder gets the length of a list of ranges wrong",
	},
	{
		Provider: "rxe", Quirk: QuirkBuildersFailLate, Releases: "all",
		Reason: "its doorbell is a system call, which can fail after the requests are queued",
	},
	{
		Provider: "rxe", Quirk: QuirkKernelInvalidateFlag, Releases: "all",
		Reason: "it passes the kernel's completion flags on as they are",
	},
}

func corruptsPushedSends(r Release) bool {
	mendedIn := map[int]int{47: 6, 48: 5, 49: 5, 50: 4, 51: 4, 52: 3, 53: 3, 54: 2, 55: 1, 56: 1}
	return r.Patch < mendedIn[r.Major]
}

// QuirksOf gives the quirks of a provider. An unknown release has those of every release.
func QuirksOf(provider string, release Release) (quirks Quirk) {
	for _, k := range KnownQuirks {
		if k.Provider == provider && (k.affects == nil || release == Release{} || k.affects(release)) {
			quirks |= k.Quirk
		}
	}
	return quirks
}

// Withheld is the capabilities that a device with these quirks must not be used for.
func (q Quirk) Withheld() (c Capability) {
	for quirk, lost := range map[Quirk]Capability{
		QuirkNoBuilders:       CapExtendedQP | CapAtomicWrite | CapFlushVisibility | CapFlushPersistence,
		QuirkNoBinds:          CapWindows | CapWindowBounds | CapPipelinedBinds,
		QuirkUnboundedWindows: CapWindowBounds,
		QuirkRepeatsBinds:     CapPipelinedBinds,
	} {
		if q.Has(quirk) {
			c |= lost
		}
	}
	return c
}

// Lacks reports whether the quirks rule out queue pairs of a type.
func (q Quirk) Lacks(typ QPType) bool { return q&quirkWithout(typ) != 0 }

func quirkWithout(typ QPType) Quirk {
	return map[QPType]Quirk{RC: QuirkNoRC, UC: QuirkNoUC, UD: QuirkNoUD}[typ]
}

// CheckQP refuses a queue pair that the device's quirks rule out.
func (a *DeviceAttr) CheckQP(config QPConfig) error {
	switch {
	case a.Quirks.Lacks(config.Type):
		return a.refusal(quirkWithout(config.Type), syscall.EOPNOTSUPP)
	case a.Quirks.Has(QuirkNoInline) && config.Caps.Inline > 0:
		return a.refusal(QuirkNoInline, syscall.EINVAL)
	}
	return nil
}

// CheckModify refuses a change of state that the device's quirks rule out.
func (a *DeviceAttr) CheckModify(attr QPAttr, mask QPMask) error {
	if a.Quirks.Has(QuirkNoReset) && mask&AttrState != 0 && attr.State == StateReset {
		return a.refusal(QuirkNoReset, syscall.EOPNOTSUPP)
	}
	return nil
}

func (a *DeviceAttr) refusal(quirk Quirk, errno syscall.Errno) error {
	reason := quirk.String()
	if i := slices.IndexFunc(KnownQuirks, func(k KnownQuirk) bool { return k.Provider == a.Provider && k.Quirk == quirk }); i >= 0 {
		reason = KnownQuirks[i].Reason
	}
	return fmt.Errorf("device %s (%s): %s: %w", a.Name, a.Provider, reason, errno)
}
