package main

import (
	"errors"
	"slices"
	"strings"
	"unicode"
)

// requirements are the transports that -require names.
type requirements []string

func (r *requirements) parse(text string) error {
	names := strings.FieldsFunc(strings.ToLower(text), func(c rune) bool { return c == ',' || unicode.IsSpace(c) })
	unknown := func(name string) bool { return name != "rdma" && name != "shm" && name != "tcp" }
	if len(names) == 0 || slices.ContainsFunc(names, unknown) {
		return errors.New("want one or more of rdma, shm and tcp, as in shm,tcp")
	}
	*r = append(*r, names...)
	return nil
}

// checkRequirements turns the failures of other transports into warnings, and adds a verdict on each that is required.
func (d *doctor) checkRequirements(required requirements) {
	for i, f := range d.Findings {
		if transport := transportOf(f.Check); f.Status == failed && transport != "" && !slices.Contains(required, transport) {
			d.Findings[i].Status = warned
		}
	}
	for _, transport := range slices.Compact(slices.Sorted(slices.Values(required))) {
		const remedy = "mend what the lines above report for it"
		switch check := "require " + transport; {
		case !d.works("loopback " + transport):
			d.fault(check, errors.New("it does not work on this host"), remedy)
		case d.Peer != "" && !d.works("peer "+transport):
			d.fault(check, errors.New("it does not work to "+d.Peer), remedy)
		default:
			d.pass(check, "it works")
		}
	}
}

// transportOf names the transport that a check is about, or is empty if every connection depends on the check.
func transportOf(check string) string {
	switch {
	case check == "peer" || strings.HasSuffix(check, "default"):
		return ""
	case strings.Contains(check, "shm"):
		return "shm"
	case strings.Contains(check, "tcp"):
		return "tcp"
	}
	return "rdma"
}
