// Rping bounces text off a server with RDMA reads and writes. It works with rdma-core's rping in
// either role, and needs a real device.
//
//	rping -s -a 192.0.2.1
//	rping -c -a 192.0.2.1 -C 10 -v -V
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"

	"github.com/verbena-rdma/verbena/cm"
)

const minSize, maxSize = 23, 65535

type options struct {
	address           string
	size, count       int
	validate, persist bool
	verbose           *log.Logger
}

func main() {
	log.SetFlags(0)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil && !errors.Is(err, context.Canceled) && !errors.Is(err, flag.ErrHelp) {
		log.Fatal("rping: ", err)
	}
}

func run(ctx context.Context, args []string, stdout io.Writer) error {
	var o options
	flags := flag.NewFlagSet("rping", flag.ContinueOnError)
	isServer := flags.Bool("s", false, "be the server")
	isClient := flags.Bool("c", false, "be the client")
	host := flags.String("a", "", "`address` to reach, or to listen on (default all)")
	port := flags.String("p", "7174", "`port`")
	verbose := flags.Bool("v", false, "print the data of each ping")
	flags.IntVar(&o.size, "S", 64, "`bytes` in a ping; for a server, the most")
	flags.IntVar(&o.count, "C", 0, "`pings` to send (default no end)")
	flags.BoolVar(&o.validate, "V", false, "check the data that comes back")
	flags.BoolVar(&o.persist, "P", false, "serve any number of clients, and not only one")
	switch err := flags.Parse(args); {
	case err != nil:
		return err
	case flags.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; give the address with -a", flags.Arg(0))
	case *isServer == *isClient:
		return errors.New("give either -s or -c")
	case *isClient && *host == "":
		return errors.New("-c needs the server's address in -a")
	case o.size < minSize || o.size > maxSize:
		return fmt.Errorf("-S is %d, and must be from %d to %d", o.size, minSize, maxSize)
	case o.count < 0:
		return fmt.Errorf("-C is %d, and cannot be negative", o.count)
	case !*verbose:
		stdout = io.Discard
	}
	o.address, o.verbose = net.JoinHostPort(*host, *port), log.New(stdout, "", 0)

	m, err := cm.Open(nil)
	if err != nil {
		return err
	}
	defer m.Close()
	if *isServer {
		return listen(ctx, m, o)
	}
	return ping(ctx, m, o)
}
