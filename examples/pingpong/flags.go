package main

import (
	"errors"
	"flag"
	"fmt"
	"slices"
)

const usage = "usage: pingpong rc|uc|ud|srq [flags] [host]"

type options struct {
	kind, host, device     string
	port, ibPort, gidIndex int
	size, mtu, depth       int
	iters, level, pairs    int
	events, check, newSend bool
}

func parse(args []string) (*options, error) {
	if len(args) == 0 || !slices.Contains([]string{"rc", "uc", "ud", "srq"}, args[0]) {
		return nil, errors.New(usage)
	}
	o := &options{kind: args[0], pairs: 1}
	flags := flag.NewFlagSet("pingpong "+o.kind, flag.ContinueOnError)
	var checks []func() error
	number := func(value *int, short, long string, byDefault, least, most int, help string) {
		flags.IntVar(value, short, byDefault, help)
		flags.IntVar(value, long, byDefault, "as -"+short)
		checks = append(checks, func() error {
			if *value < least || *value > most {
				return fmt.Errorf("-%s is %d, and must be from %d to %d", short, *value, least, most)
			}
			return nil
		})
	}
	toggle := func(value *bool, short, long, help string) {
		flags.BoolVar(value, short, false, help)
		flags.BoolVar(value, long, false, "as -"+short)
	}
	flags.StringVar(&o.device, "d", "", "device (default the first that works)")
	flags.StringVar(&o.device, "ib-dev", "", "as -d")
	number(&o.port, "p", "port", 18515, 0, 65535, "TCP port of the server")
	number(&o.ibPort, "i", "ib-port", 1, 1, 255, "port of the device")
	number(&o.gidIndex, "g", "gid-idx", -1, -1, 255, "index of the local GID; -1 picks one")
	number(&o.depth, "r", "rx-depth", 500, 1, 1<<20, "receives posted at a time")
	number(&o.iters, "n", "iters", 1000, 1, 1<<30, "exchanges")
	number(&o.level, "l", "sl", 0, 0, 15, "service level")
	toggle(&o.events, "e", "events", "sleep on completion events, and do not poll")
	toggle(&o.check, "c", "chk", "check the data")
	toggle(&o.newSend, "N", "new_send", "post through the ibv_wr_* interface")
	if o.kind == "ud" {
		number(&o.size, "s", "size", 1024, 1, 1<<30, "bytes in a message")
	} else {
		number(&o.size, "s", "size", 4096, 1, 1<<30, "bytes in a message")
		number(&o.mtu, "m", "mtu", 1024, 256, 4096, "path MTU")
	}
	if o.kind == "srq" {
		number(&o.pairs, "q", "num-qp", 16, 1, srqRecords-1, "queue pairs")
	}

	// Flags may follow the host.
	err := flags.Parse(args[1:])
	if o.host = flags.Arg(0); err == nil && flags.NArg() > 0 {
		err = flags.Parse(flags.Args()[1:])
	}
	switch {
	case err != nil:
		return nil, err
	case flags.NArg() > 0:
		return nil, errors.New(usage)
	case o.pairs > o.depth && o.depth > 0:
		return nil, fmt.Errorf("-r is %d, and must be at least the %d queue pairs of -q", o.depth, o.pairs)
	}
	for _, check := range checks {
		err = errors.Join(err, check())
	}
	return o, err
}
