package selftest

import (
	"cmp"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

// What a report has in place of what it leaves out.
const (
	someAddress = "ADDRESS"
	someHost    = "HOST"
)

var (
	// dotted takes in a word before the numbers, to tell "libibverbs.so.1.14.44.0" from an address.
	dotted = regexp.MustCompile(`(?:\.so\.)?\d+(?:\.\d+){3,}`)
	// grouped finds IPv6 addresses, and GIDs, GUIDs and MACs as any tool writes them.
	grouped = regexp.MustCompile(`(?i)[0-9a-f]*(?::[0-9a-f]*){2,}(?:(?:\.\d+){3})?`)
	// bare finds a GUID or a MAC without colons, also in a name such as rocex525400c0fe12 or enx525400c0fe12.
	bare   = regexp.MustCompile(`(?i)[0-9a-f]{12,}|[0-9a-f]{2}(?:-[0-9a-f]{2}){5}`)
	lid    = regexp.MustCompile(`(?i)\b([ds]?lid[ :=]+)(?:0x[0-9a-f]+|\d+)`)
	letter = regexp.MustCompile(`[\pL\pN_]`)
)

// A redactor takes addresses, and the host names that it knows, out of text.
type redactor struct{ names *regexp.Regexp }

func newRedactor(hosts []string) redactor {
	var names []string
	for _, host := range hosts {
		if _, err := netip.ParseAddr(host); err == nil {
			continue
		}
		short, _, _ := strings.Cut(host, ".")
		for _, name := range []string{strings.TrimSuffix(host, "."), short} {
			if name != "" {
				names = append(names, regexp.QuoteMeta(strings.ToValidUTF8(name, "")))
			}
		}
	}
	if names == nil {
		return redactor{}
	}
	slices.SortFunc(names, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	// A resolver may add a domain to the name that it was given.
	return redactor{regexp.MustCompile(`(?i)(?:` + strings.Join(names, "|") + `)(?:\.[a-z0-9][a-z0-9-]*)*`)}
}

// text redacts prose, such as an error, and puts it on one line.
func (r redactor) text(s string) string {
	s = withoutGrouped(strings.ReplaceAll(s, "\n", "; "))
	s = dotted.ReplaceAllStringFunc(s, func(match string) string {
		if strings.HasPrefix(match, ".so.") {
			return match
		}
		return someAddress
	})
	s = bare.ReplaceAllString(r.version(s), someAddress)
	return lid.ReplaceAllString(s, "${1}"+someAddress)
}

// version redacts text in which 1.2.3.4 is no address. A kernel that was built on a host may have its name.
func (r redactor) version(s string) string {
	s = printable(s)
	if r.names == nil {
		return s
	}
	var out strings.Builder
	done := 0
	for _, span := range r.names.FindAllStringIndex(s, -1) {
		before, after := s[max(span[0]-1, 0):span[0]], s[span[1]:min(span[1]+1, len(s))]
		if !letter.MatchString(before + after) {
			out.WriteString(s[done:span[0]] + someHost)
			done = span[1]
		}
	}
	return out.String() + s[done:]
}

// withoutGrouped leaves what has too few groups for an address, such as a PCI slot.
func withoutGrouped(s string) string {
	return grouped.ReplaceAllStringFunc(s, func(match string) string {
		address, colon := match, ""
		if !strings.HasSuffix(match, "::") && strings.HasSuffix(match, ":") {
			address, colon = match[:len(match)-1], ":"
		}
		if strings.Contains(address, "::") || strings.Count(address, ":") >= 3 {
			return someAddress + colon
		}
		return match
	})
}

// printable keeps a server's control characters off the terminal.
func printable(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, s)
}

// redacted returns a copy that can be published.
func (r Report) redacted(hosts []string) Report {
	redact := newRedactor(hosts)
	r.Client, r.Server = redact.host(r.Client), redact.host(r.Server)
	if r.Route != nil {
		r.Route = &Route{redact.text(r.Route.Client), redact.text(r.Route.Server), r.Route.Link, r.Route.MTU}
	}
	r.Checks = mapped(r.Checks, func(c Result) Result {
		c.Detail = redact.text(c.Detail)
		return c
	})
	r.Measurements = slices.Clone(r.Measurements)
	return r
}

func (r redactor) host(original *Host) *Host {
	if original == nil {
		return nil
	}
	h := *original
	h.Verbena, h.Platform, h.System = printable(h.Verbena), printable(h.Platform), printable(h.System)
	h.Library, h.Kernel = printable(h.Library), r.version(h.Kernel)
	h.Settings = map[string]string{}
	for _, variable := range variables {
		if value, ok := original.Settings[variable]; ok {
			h.Settings[variable] = r.text(value)
		}
	}
	h.Cards = mapped(h.Cards, func(c Card) Card {
		c.Name, c.Unusable = r.text(c.Name), r.text(c.Unusable)
		c.Provider, c.Part, c.Board, c.Firmware = printable(c.Provider), printable(c.Part), printable(c.Board), printable(c.Firmware)
		c.Capabilities, c.Quirks = mapped(c.Capabilities, printable), mapped(c.Quirks, printable)
		c.Ports = mapped(c.Ports, func(p Port) Port {
			p.State, p.LinkLayer = printable(p.State), printable(p.LinkLayer)
			return p
		})
		return c
	})
	return &h
}

// mapped never returns nil, which JSON would write as null.
func mapped[T any](items []T, change func(T) T) []T {
	changed := make([]T, len(items))
	for i, item := range items {
		changed[i] = change(item)
	}
	return changed
}
