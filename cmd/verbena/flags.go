package main

import (
	"errors"
	"flag"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

const defaultPort = "7471"

// parseAddress completes a host, or a host and port, as people type them.
func parseAddress(text string) (string, error) {
	text = strings.TrimSpace(text)
	bare := text
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		bare = text[1 : len(text)-1]
	}
	if addr, err := netip.ParseAddr(bare); err == nil {
		return net.JoinHostPort(addr.String(), defaultPort), nil
	}
	full := text
	if _, err := strconv.Atoi(text); err == nil {
		full = ":" + text
	} else if text != "" && !strings.Contains(text, ":") {
		full += ":" + defaultPort
	}
	host, port, err := net.SplitHostPort(full)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil || strings.ContainsAny(host, " /") {
		return "", usagef("invalid address %q: want HOST, HOST:PORT, [IPv6]:PORT or :PORT, as in 192.0.2.1:%s", text, defaultPort)
	}
	return full, nil
}

// peerFlags are those of a command that can be either end of a pair.
type peerFlags struct {
	listen   string
	settings bench.Settings
}

func (p *peerFlags) declare(flags *flag.FlagSet) {
	flags.Func("listen", "be the server, on this `address` and the port after it", func(text string) (err error) {
		p.listen, err = parseAddress(text)
		return err
	})
	flags.Func("device", "the `devices` that this end may use, as in mlx5_0 or mlx5_0:1,mlx5_1:1", func(text string) error {
		p.settings.Device = text
		_, err := fabric.ParseSelectors(text)
		return err
	})
	flags.Func("traffic-class", "the RoCE traffic `class`, 0 to 255", upTo(255, &p.settings.TrafficClass))
	flags.Func("service-level", "the service `level`, 0 to 15", upTo(15, &p.settings.ServiceLevel))
}

func upTo(limit uint64, into *uint8) func(string) error {
	return func(text string) error {
		n, err := strconv.ParseUint(strings.TrimSpace(text), 0, 8)
		if err != nil || n > limit {
			return errors.New("want a number from 0 to " + strconv.FormatUint(limit, 10))
		}
		*into = uint8(n)
		return nil
	}
}

// peer gives the server's address, if the command line names one. It refuses a server's command
// line that has what only a client can use.
func (p *peerFlags) peer(flags *flag.FlagSet, args []string) (address string, err error) {
	switch {
	case p.listen != "" && len(args) > 0:
		return "", usagef("give -listen or a server's address, not both")
	case p.listen != "":
		flags.Visit(func(f *flag.Flag) {
			if f.Name != "listen" && f.Name != "device" && f.Name != "json" {
				err = usagef("-%s belongs on the client, which applies it to both ends", f.Name)
			}
		})
		return "", err
	case len(args) > 0:
		return parseAddress(args[0])
	}
	return "", nil
}
