//go:build linux

package selftest

import (
	"flag"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// failVariable makes the client of the played perftest fail.
const failVariable = "VERBENA_TEST_PERFTEST_FAILS"

// installPerftest has the test binary stand in for perftest.
func installPerftest(t *testing.T) {
	self, err := os.Executable()
	require.NoError(t, err)
	folder := t.TempDir()
	for _, name := range []string{"ib_send_lat", "ib_send_bw"} {
		require.NoError(t, os.Symlink(self, filepath.Join(folder, name)))
	}
	t.Setenv("PATH", folder)
	t.Setenv("GORACE", "atexit_sleep_ms=0")
}

func playPerftest(name string, args []string) int {
	flags := flag.NewFlagSet(name, flag.ExitOnError)
	port, size := flags.String("port", "", ""), flags.Int("size", 0, "")
	for _, option := range []string{"ib-dev", "ib-port", "iters", "mtu", "sl", "pkey_index", "gid-index", "tclass"} {
		flags.String(option, "", "")
	}
	flags.Bool("CPU-freq", false, "")
	flags.Bool("noPeak", false, "")
	_ = flags.Parse(args)
	fmt.Println(" local address: LID 0x2a QPN 0x0011 PSN 0x3c1f0b\n GID: 00:00:00:00:00:00:00:00:00:00:255:255:192:00:02:01")
	var err error
	switch {
	case flags.NArg() == 0:
		var listener net.Listener
		if listener, err = net.Listen("tcp", "127.0.0.1:"+*port); err == nil {
			_, err = listener.Accept()
		}
	case os.Getenv(failVariable) != "":
		err = fmt.Errorf("no completion from %s", flags.Arg(0))
	default:
		_, err = net.Dial("tcp", net.JoinHostPort(flags.Arg(0), *port))
		fmt.Println(" #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]")
		fmt.Printf(" %d       1000          0.90           7.10         1.25\n", *size)
	}
	if err != nil {
		fmt.Println(err)
		return 1
	}
	return 0
}

func TestPerftestsFiguresStandBesideOurs(t *testing.T) {
	installPerftest(t)
	r := connected(t, between(t, card(nil), card(nil)))
	r.Perftest = true
	r.measure(workloads[0])
	r.measure(workloads[1])
	require.Equal(t, &Figure{RoundTrip: 2500 * time.Nanosecond}, r.report.Measurements[0].Perftest, "%+v", r.report.Checks)
	require.Equal(t, &Figure{Rate: 1.25e6}, r.report.Measurements[1].Perftest)
}

func TestAFailureOfPerftestIsOnlyAWarning(t *testing.T) {
	installPerftest(t)
	t.Setenv(failVariable, "1")
	r := connected(t, between(t, card(nil), card(nil)))
	r.Perftest = true
	r.measure(workloads[0])
	result := r.report.redacted(nil).find(t, workloads[0].perftestName())
	require.Equal(t, Warned, result.Status)
	require.Equal(t, "running ib_send_lat: exit status 1: no completion from ADDRESS", result.Detail)
	require.Empty(t, r.report.Faults())
	require.Nil(t, r.report.Measurements[0].Perftest)
}

func TestOutputWithoutAFigureIsRefused(t *testing.T) {
	for _, output := range []string{"", " 64 1000 0.00 0.00 0.000000", " 64 1000 inf inf inf", " 64 1000 -nan -nan -nan", " 2 1000 1 1 1"} {
		_, err := workloads[0].parse(output)
		require.Error(t, err, output)
	}
}
