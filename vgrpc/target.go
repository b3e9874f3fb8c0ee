package vgrpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
)

// A target is the servers that a client was given.
type target struct {
	addresses   []string // each a host and a port
	passthrough bool     // names go to the dialer as they are
}

func parseTarget(text string) (t target, err error) {
	list := strings.TrimSpace(text)
	if scheme, rest, ok := strings.Cut(list, "://"); ok {
		t.passthrough = strings.EqualFold(scheme, "passthrough")
		if !t.passthrough && !strings.EqualFold(scheme, "dns") {
			return t, fmt.Errorf("vgrpc: the address %q has the scheme %q, and only dns and passthrough are known", text, scheme)
		}
		if list, ok = strings.CutPrefix(rest, "/"); !ok {
			return t, fmt.Errorf("vgrpc: the address %q must start with %s:///; to choose a name server, set ClientConfig.Resolver", text, scheme)
		}
	}
	t.addresses = strings.FieldsFunc(list, func(c rune) bool { return c == ',' || c == ' ' || c == '\t' || c == '\n' })
	if len(t.addresses) == 0 {
		return t, errors.New("vgrpc: the address is empty")
	}
	for _, address := range t.addresses {
		if _, port, err := net.SplitHostPort(address); !t.passthrough && (err != nil || port == "") {
			return t, fmt.Errorf("vgrpc: the address %q must be a host and a port, such as store:7471", address)
		}
	}
	return t, nil
}

// A location is where one server is dialled, and the address that the user gave for it.
type location struct{ address, given string }

// isName reports whether an address has to be looked up.
func (t target) isName(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	_, err := netip.ParseAddr(host)
	return !t.passthrough && host != "" && err != nil
}

func (t target) resolve(ctx context.Context, resolver *net.Resolver, address string) ([]location, error) {
	if !t.isName(address) {
		return []location{{address, address}}, nil
	}
	host, port, _ := net.SplitHostPort(address)
	hosts, err := resolver.LookupHost(ctx, host)
	locations := make([]location, len(hosts))
	for i, found := range hosts {
		locations[i] = location{net.JoinHostPort(found, port), address}
	}
	return locations, err
}
