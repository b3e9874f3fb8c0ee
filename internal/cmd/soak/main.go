// Soak runs several processes that trade checksummed traffic of every kind, while connections come
// and go, calls are cancelled and processes are killed. It fails on a wrong byte, a stall, an error
// that no kill explains, or growth in memory, descriptors or goroutines. It needs Linux.
//
// With -nics each process plays a host with several NICs, which are cut off, taken down, removed and
// healed at random. Each connection is left a rail, so no outage excuses an error.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"time"

	"github.com/verbena-rdma/verbena/channel"
)

// workerVariable holds the options, as JSON, in the processes that the supervisor starts.
const workerVariable = "VERBENA_SOAK_WORKER"

type options struct {
	Transport channel.Transport
	Duration  time.Duration
	Processes int
	Rate      int
	KillEvery time.Duration
	Stall     time.Duration
	Seed      uint64
	NICs      int
	Outage    time.Duration

	Worker int // counts from 1, and is never reused
}

func main() {
	var err error
	if settings := os.Getenv(workerVariable); settings != "" {
		err = runWorker(settings)
	} else {
		err = run(os.Args[1:], os.Stdout)
	}
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "soak:", err)
		os.Exit(1)
	}
}

func run(args []string, out io.Writer) (err error) {
	var o options
	flags := flag.NewFlagSet("soak", flag.ContinueOnError)
	transport := flags.String("transport", "shm", "shm, tcp, rdma or auto")
	flags.DurationVar(&o.Duration, "duration", time.Minute, "how long to run")
	flags.IntVar(&o.Processes, "processes", 3, "how many processes; the first is never killed")
	flags.IntVar(&o.Rate, "rate", 0, "most messages a second from each process, with each 16 KiB counted as one more; 0 is no limit")
	flags.DurationVar(&o.KillEvery, "kill-every", 5*time.Second, "mean time between kills")
	flags.DurationVar(&o.Stall, "stall", time.Minute, "how long a connection may make no progress")
	flags.IntVar(&o.NICs, "nics", 0, "play 2 to 8 NICs in each process, which fail and return; this replaces -transport")
	flags.DurationVar(&o.Outage, "outage", time.Second, "mean time for which played NICs fail")
	flags.Uint64Var(&o.Seed, "seed", rand.Uint64(), "fixes the choices of traffic, but not its timing")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if o.Transport, err = channel.ParseTransport(*transport); err != nil {
		return err
	}
	if flags.NArg() > 0 || o.Processes < 2 || o.Rate < 0 || min(o.Duration, o.KillEvery, o.Stall, o.Outage) <= 0 {
		return errors.New("give only flags, with 2 or more processes, a rate of 0 or more, and times above 0")
	}
	if o.NICs != 0 {
		if o.Transport = channel.RDMA; o.NICs < 2 || o.NICs > 8 {
			return errors.New("give from 2 to 8 NICs")
		}
	}
	fmt.Fprintf(out, "soak on %s for %v with %d processes, seed %d\n", o.Transport, o.Duration, o.Processes, o.Seed)
	return supervise(o, out)
}
