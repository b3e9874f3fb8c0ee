package driver

// Quirk is a set of the ways in which a provider departs from what it reports.
type Quirk uint32

// The quirks.
const (
	// QuirkLosesSRQReceives means that a shared receive which a failing queue pair had taken may
	// never complete, so its buffer is never returned.
	QuirkLosesSRQReceives Quirk = 1 << iota
	// QuirkNoRC means that the device has no reliable connections.
	QuirkNoRC
)

var quirkNames = []string{"loses-srq-receives", "no-rc"}

// Has reports whether q holds all of want.
func (q Quirk) Has(want Quirk) bool { return q&want == want }

func (q Quirk) String() string { return bitNames(uint32(q), quirkNames) }

// QuirksOf gives the quirks of a provider.
func QuirksOf(provider string) Quirk {
	return map[string]Quirk{"bnxt_re": QuirkLosesSRQReceives, "efa": QuirkNoRC}[provider]
}
