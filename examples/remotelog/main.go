// Remotelog appends records to a mapped file on another host, without that host's processor. The
// writer can be killed at any point, and the log holds only whole records.
//
//	remotelog [flags] serve FILE     keep the log, for one writer at a time
//	remotelog [flags] append         append each line of the input, and print the new tail
//	remotelog print FILE             print the records
//
// A record is written behind the tail and flushed, and only then does an atomic write move the
// tail over it. With a real device the file must be on tmpfs, hugetlbfs or a DAX file system. The
// server trusts whoever can reach its address.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/signal"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/qp"
)

type options struct {
	address, device string
	size            int
	pmem, emulate   bool
}

// A hello is what each end tells the other over TCP.
type hello struct {
	Address qp.Address
	Log     []byte `json:",omitempty"` // the server's descriptor of the file
}

func main() {
	var o options
	flag.StringVar(&o.address, "addr", "127.0.0.1:7472", "TCP address of the server")
	flag.StringVar(&o.device, "d", "", "device (default the first that works)")
	flag.IntVar(&o.size, "size", 4<<20, "serve: bytes in a new file")
	flag.BoolVar(&o.pmem, "pmem", false, "serve: declare that the file is in persistent memory")
	flag.BoolVar(&o.emulate, "emulate", false, "append: emulate flush and atomic write, also where they are native")
	flag.Parse()
	if err := run(&o, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "remotelog:", err)
		os.Exit(1)
	}
}

func run(o *options, args []string) error {
	switch {
	case len(args) == 2 && args[0] == "serve":
		listener, err := net.Listen("tcp", o.address)
		if err != nil {
			return err
		}
		defer listener.Close()
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
		defer stop()
		return serve(ctx, o, args[1], listener)
	case len(args) == 1 && args[0] == "append":
		return appendLines(context.Background(), o, os.Stdin, os.Stdout)
	case len(args) == 2 && args[0] == "print":
		records, err := readLog(args[1])
		for _, record := range records {
			fmt.Printf("%s\n", record)
		}
		return err
	}
	return errors.New("usage: remotelog [flags] serve FILE | append | print FILE")
}

func openDevice(o *options) (*device.Device, error) {
	dev, err := device.Open(&device.Config{Name: o.device})
	if err == nil && dev.Fallback() != nil {
		fmt.Fprintln(os.Stderr, "remotelog: using the soft device, which reaches only this host:", dev.Fallback())
	}
	return dev, err
}
