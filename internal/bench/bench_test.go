//go:build linux

package bench

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

//verbena:rdma EveryWork

func TestMain(m *testing.M) {
	Assume(nil)
	goleak.VerifyTestMain(m)
}

// serve gives the address of a server in this process, and the outcome of each of its jobs.
func serve(t *testing.T) (address string, outcomes <-chan error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	ended, served := make(chan error, 64), make(chan error)
	server := Server{Report: func(_ net.Addr, _ Job, err error) { ended <- err }}
	go func() { served <- server.Serve(t.Context(), listener) }()
	t.Cleanup(func() { assert.NoError(t, <-served) })
	return listener.Addr().String(), ended
}

var shm = Settings{Transport: "shm"}

func TestEveryWorkDeliversItsCount(t *testing.T) {
	jobs := []Job{{Work: RoundTrip, Via: TCP, Size: 8}, {Work: OneWay, Via: TCP, Size: 1000}}
	transports := []string{"shm", "tcp"}
	if os.Getenv("VERBENA_TEST_RDMA") == "1" {
		transports = append(transports, "rdma")
	}
	for _, transport := range transports {
		for _, job := range []Job{
			{Work: RoundTrip, Via: Messages, Size: 64, Idle: 3}, {Work: OneWay, Via: Messages, Size: 70_000},
			{Work: Batched, Via: Messages, Size: 12}, {Work: OwnMemory, Via: Messages, Size: 8192},
			{Work: Read, Via: Messages, Size: 4096}, {Work: Write, Via: Messages, Size: 4096},
			{Work: Scatter, Via: Messages, Size: 256}, {Work: RoundTrip, Via: Messages, Size: 70_000, Hollow: true},
			{Work: Blocks, Via: Messages, Size: 256},
			{Work: RoundTrip, Via: Stream, Size: 64}, {Work: OneWay, Via: Stream, Size: 1000},
			{Work: OneWay, Via: Messages, Size: 70_000, EveryByte: true}, {Work: OneWay, Via: Stream, Size: 1000, EveryByte: true},
		} {
			job.Settings.Transport = transport
			jobs = append(jobs, job)
		}
	}
	for _, job := range jobs {
		t.Run(fmt.Sprint(job, " ", job.Settings.Transport), func(t *testing.T) {
			address, outcomes := serve(t)
			job.Conns = 2
			r, path, err := Run(t.Context(), address, job, Limit{Count: 151})
			if err != nil && len(outcomes) > 0 {
				t.Log("the server:", <-outcomes)
			}
			require.NoError(t, err)
			require.NoError(t, <-outcomes)
			require.EqualValues(t, 151, r.Messages)
			require.EqualValues(t, 151*job.Size, r.Bytes)
			if job.Work == RoundTrip {
				require.EqualValues(t, 151, r.Latency.total)
			}
			if job.Via != TCP {
				require.Equal(t, job.Settings.Transport, path.Transport)
			}
		})
	}
}

func TestASecondProcessServesATimedPassAndItsFootprint(t *testing.T) {
	second, err := Spawn(t.Context(), RoleJobs)
	require.NoError(t, err)
	s, err := Open(t.Context(), second.Address, Job{Work: OneWay, Via: TCP, Size: 64, Conns: 1, Idle: 20})
	require.NoError(t, err)
	_, before, err := s.Footprints(t.Context())
	require.NoError(t, err)
	require.NoError(t, s.Connect(t.Context()))
	_, after, err := s.Footprints(t.Context())
	require.NoError(t, err)
	require.EqualValues(t, 21, after.Since(before).FDs)
	r, err := s.Pass(t.Context(), Limit{Duration: 10 * time.Millisecond})
	require.NoError(t, err)
	require.Positive(t, r.Messages)
	require.Positive(t, r.Server.CPU)
	require.NoError(t, s.Close())
	require.NoError(t, second.Close())
}

func TestIdleConnectionsApartComeFromProcessesOfTheirOwn(t *testing.T) {
	address, outcomes := serve(t)
	s, err := Open(t.Context(), address, Job{Work: RoundTrip, Via: Messages, Size: 64, Idle: 3, Apart: true, Settings: shm})
	require.NoError(t, err)
	require.NoError(t, s.Connect(t.Context()))
	require.Zero(t, s.carrier.(*endpoint).Stats().ConnsOpened)
	require.NoError(t, s.Close())
	require.NoError(t, <-outcomes)
	require.Len(t, s.peers, 3)
	for _, peer := range s.peers {
		require.True(t, peer.command.ProcessState.Success())
	}
}

func TestSharedPagesAreHeldOnceTheyExistThoughUntouchedHere(t *testing.T) {
	const size = 64 << 20
	file, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	defer unix.Close(file)
	require.NoError(t, unix.Ftruncate(file, 4*size))
	for at, piece := 0, make([]byte, 1<<20); at < size; at += len(piece) {
		_, err = unix.Pwrite(file, piece, int64(at))
		require.NoError(t, err)
	}
	before, err := heldMemory()
	require.NoError(t, err)
	memory, err := unix.Mmap(file, 0, 4*size, unix.PROT_READ, unix.MAP_SHARED)
	require.NoError(t, err)
	after, err := heldMemory()
	require.NoError(t, errors.Join(err, unix.Munmap(memory)))
	require.InDelta(t, size, after-before, size/4)
}

func TestACancelledClientLeavesTheServerFreeForTheNext(t *testing.T) {
	address, outcomes := serve(t)
	for _, via := range []Via{Messages, Stream, TCP} {
		s, err := Open(t.Context(), address, Job{Work: OneWay, Via: via, Size: 64, Conns: 2, Settings: shm})
		require.NoError(t, err)
		require.NoError(t, s.Connect(t.Context()))
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		_, err = s.Pass(ctx, Limit{Duration: time.Hour})
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NoError(t, s.Close())
		require.Error(t, <-outcomes)
	}
}

func TestAMessageOutOfSequenceFailsThePass(t *testing.T) {
	address, _ := serve(t)
	s, err := Open(t.Context(), address, Job{Work: OneWay, Via: Messages, Size: 64, Conns: 1, Settings: shm})
	require.NoError(t, err)
	defer s.Close()
	require.NoError(t, s.Connect(t.Context()))
	s.active[0].(*messageLink).sent = 7
	_, err = s.Pass(t.Context(), Limit{Count: 1})
	require.ErrorContains(t, err, "on the server: message 0 is numbered 7")
}

func TestAHollowMessageIsStillCheckedForOrderAndLength(t *testing.T) {
	address, _ := serve(t)
	for want, spoil := range map[string]func(*messageLink){
		"message 0 is numbered 7": func(l *messageLink) { l.sent = 7 },
		"has 70001 bytes":         func(l *messageLink) { l.job.Size++ },
	} {
		s, err := Open(t.Context(), address, Job{Work: OneWay, Via: Messages, Size: 70_000, Conns: 1, Settings: shm, Hollow: true})
		require.NoError(t, err)
		require.NoError(t, s.Connect(t.Context()))
		spoil(s.active[0].(*messageLink))
		_, err = s.Pass(t.Context(), Limit{Count: 1})
		require.ErrorContains(t, err, want)
		require.NoError(t, s.Close())
	}
}

func TestAMessageWrittenOnlyAtItsEndsFailsAPassOfEveryByte(t *testing.T) {
	address, _ := serve(t)
	for _, via := range []Via{Messages, TCP} {
		s, err := Open(t.Context(), address, Job{Work: OneWay, Via: via, Size: 70_000, Conns: 1, Settings: shm, EveryByte: true})
		require.NoError(t, err)
		require.NoError(t, s.Connect(t.Context()))
		switch l := s.active[0].(type) {
		case *messageLink:
			l.job.EveryByte = false
		case *streamLink:
			l.job.EveryByte = false
		}
		_, err = s.Pass(t.Context(), Limit{Count: 1})
		require.ErrorContains(t, err, "one number throughout", via)
		require.NoError(t, s.Close())
	}
}

func TestAScatteredReadOfTheWrongBlockFailsThePass(t *testing.T) {
	address, _ := serve(t)
	s, err := Open(t.Context(), address, Job{Work: Scatter, Via: Messages, Size: 64, Conns: 1, Settings: shm})
	require.NoError(t, err)
	defer s.Close()
	require.NoError(t, s.Connect(t.Context()))
	_, err = s.Pass(t.Context(), Limit{Count: 2*scatterReads + 1})
	require.NoError(t, err)
	l := s.active[0].(*scatterLink)
	l.remote = l.remote.Slice(64, l.remote.Len())
	_, err = s.Pass(t.Context(), Limit{Count: 1})
	require.ErrorContains(t, err, "is numbered")
}

func TestABlockListThatBringsTheWrongPagesFailsThePass(t *testing.T) {
	address, _ := serve(t)
	s, err := Open(t.Context(), address, Job{Work: Blocks, Via: Messages, Size: 64, Conns: 1, Settings: shm})
	require.NoError(t, err)
	defer s.Close()
	require.NoError(t, s.Connect(t.Context()))
	r, err := s.Pass(t.Context(), Limit{Count: 3*scatterReads + 1})
	require.NoError(t, err)
	require.EqualValues(t, 3*scatterReads+1, r.Messages)
	l := s.active[0].(*blocksLink)
	l.remote = l.remote.Slice(64, l.remote.Len())
	_, err = s.Pass(t.Context(), Limit{Count: 1})
	require.ErrorContains(t, err, "is numbered")
}

func TestPacedRequestsAreNeverEarly(t *testing.T) {
	address, _ := serve(t)
	for _, via := range []Via{Messages, TCP} {
		job := Job{Work: RoundTrip, Via: via, Size: 64, Conns: 1, Rate: 5000, Settings: shm}
		r, _, err := Run(t.Context(), address, job, Limit{Count: 100})
		require.NoError(t, err)
		require.EqualValues(t, 100, r.Lateness.total)
		require.LessOrEqual(t, r.Rate(), 5000.0)
	}
}

func TestASequenceRefusesAShortOrTornMessage(t *testing.T) {
	var sent, got sequence
	message := make([]byte, 64)
	sent.stamp(message, false)
	_, err := got.check(message[:63], 64)
	require.ErrorContains(t, err, "63 bytes")
	message[56]++
	_, err = got.check(message, 64)
	require.ErrorContains(t, err, "1 at its end")
}

func TestTheServerRefusesBadRequestsAndGoesOn(t *testing.T) {
	address, _ := serve(t)
	job := func(fields string) string {
		return `{"protocol":"` + protocol + `","step":"open","job":{"work":"one-way","via":"messages",` + fields + "}}\n"
	}
	for line, want := range map[string]string{
		"GET / HTTP/1.1\r\n":                            "is not",
		strings.Repeat("x", maxLine):                    "is not",
		`{"protocol":"verbena-bench/0"}` + "\n":         "of this version",
		job(`"size":7`):                                 "outside the range from 8B",
		job(`"size":64,"conns":-1`):                     "connections",
		job(`"size":64,"conns":1,"idle":16384`):         "connections",
		job(`"size":1073741824,"conns":3`):              "2 GiB",
		job(`"size":64,"procs":-1`):                     "GOMAXPROCS",
		job(`"size":64,"conns":1,"rate":5`):             "only for round trips",
		job(`"size":64,"via":"stream","hollow":true`):   "cannot be hollow",
		job(`"size":65,"every_byte":true`):              "multiple of 8",
		job(`"size":64,"work":"x"`):                     "cannot do",
		job(`"size":64,"settings":{"transport":"ipx"}`): "ipx",
	} {
		conn, err := net.Dial("tcp", address)
		require.NoError(t, err)
		_, err = io.WriteString(conn, line)
		require.NoError(t, err)
		answer, err := bufio.NewReader(conn).ReadString('\n')
		require.NoError(t, err)
		require.Contains(t, answer, want)
		conn.Close()
	}
}

func TestTheClientNamesAServerThatIsAbsentOrSomethingElse(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() {
		if conn, err := listener.Accept(); assert.NoError(t, err) {
			defer conn.Close()
			fmt.Fprintln(conn, "220 ready")
			_, _ = io.Copy(io.Discard, conn)
		}
	}()
	job := Job{Work: RoundTrip, Via: TCP, Size: 64, Conns: 1}
	_, err = Open(t.Context(), listener.Addr().String(), job)
	require.ErrorIs(t, err, errStranger)
	listener.Close()
	_, err = Open(t.Context(), listener.Addr().String(), job)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
}

func TestPercentilesAreWithinOnePercent(t *testing.T) {
	var h, upper Histogram
	for i := range time.Duration(500) {
		h.Add((i + 1) * 997)
		upper.Add((i + 501) * 997)
	}
	h.merge(&upper)
	for _, p := range []float64{0.1, 1, 50, 99, 100} {
		require.InEpsilon(t, p*9970, float64(h.Percentile(p)), 0.01, p)
	}
	require.EqualValues(t, 997_000, h.Max())
	h.Add(-1)
	h.Add(time.Hour)
	require.Zero(t, h.Percentile(0))
	require.Equal(t, time.Hour, h.Max())
}
