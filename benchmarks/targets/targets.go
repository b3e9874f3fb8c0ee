package main

import (
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/bench"
	"github.com/verbena-rdma/verbena/internal/units"
)

// A place is where a target is measured.
type place string

const (
	onHost  place = "host"
	onRDMA  place = "rdma"  // the host's device, or else Soft-RoCE in a guest
	onModel place = "model" // the modelled card
)

var places = []place{onHost, onModel, onRDMA}

// A bound is a limit on the ratio to a peer, or on a count.
type bound struct {
	Kind  string  `json:"kind"`
	Limit float64 `json:"limit"`
	// Floor, if not 0, stands for either figure of a ratio when that is smaller. It lets counts be
	// compared that are zero but for the runtime's timers.
	Floor float64 `json:"floor,omitempty"`
}

func atMost(limit float64) bound  { return bound{Kind: "at most", Limit: limit} }
func atLeast(limit float64) bound { return bound{Kind: "at least", Limit: limit} }

func (b bound) holds(value float64) bool {
	if b.Kind == atMost(0).Kind {
		return value <= b.Limit
	}
	return value >= b.Limit
}

// A target is one line of the table. A row may have several.
type target struct {
	row    int
	where  place
	work   string
	metric metric
	ours   *probe
	peer   *probe // nil for a count
	bound  bound
}

const (
	kib = 1 << 10
	mib = 1 << 20
)

// busyConns is how many connections show whether the cost of a message grows with their number.
const busyConns = 1000

func messages(transport string, work bench.Work, size int) bench.Job {
	return bench.Job{Work: work, Via: bench.Messages, Size: size, Conns: 1, Settings: bench.Settings{Transport: transport}}
}

func via(api bench.Via, job bench.Job) bench.Job {
	job.Via = api
	return job
}

func goTCP(work bench.Work, size int) bench.Job { return via(bench.TCP, messages("", work, size)) }

func spinning(spin time.Duration, job bench.Job) bench.Job {
	job.Settings.Spin = &spin
	return job
}

func neverSpin(job bench.Job) bench.Job { return spinning(0, job) }

func paced(perSecond int, job bench.Job) bench.Job {
	job.Rate = perSecond
	return job
}

func busyPoll(job bench.Job) bench.Job {
	job.Settings.BusyPoll = true
	return job
}

func besideIdle(n int, job bench.Job) bench.Job {
	job.Idle = n
	return job
}

func besideBusy(procs int, job bench.Job) bench.Job {
	job.Busy, job.Procs = true, procs
	return job
}

func onConns(n int, job bench.Job) bench.Job {
	job.Conns = n
	return job
}

func everyByte(job bench.Job) bench.Job {
	job.EveryByte = true
	return job
}

func apart(job bench.Job) bench.Job {
	job.Apart = true
	return job
}

// allTargets lists the targets by row. Those that share a probe share its measurements.
func allTargets() []target {
	probes := make(map[bench.Job]*probe)
	run := func(job bench.Job) *probe {
		if probes[job] == nil {
			probes[job] = jobProbe(job)
		}
		return probes[job]
	}
	shm := func(work bench.Work, size int) *probe { return run(messages("shm", work, size)) }
	rdma := func(work bench.Work, size int) *probe { return run(messages("rdma", work, size)) }
	tcp := func(work bench.Work, size int) *probe { return run(messages("tcp", work, size)) }
	var (
		ping, tcpPing     = messages("shm", bench.RoundTrip, 64), goTCP(bench.RoundTrip, 64)
		rdmaPing          = messages("rdma", bench.RoundTrip, 64)
		sleepingPing      = run(neverSpin(ping))
		tcpBulk           = run(goTCP(bench.OneWay, 64*kib))
		ucxRate           = ucx("tag_bw", 64)
		grpcOne, grpcMany = calls(grpcOn(plainTCP), 1), calls(grpcOn(plainTCP), 64)
		crowd             = footprintProbe(idle("shm", 10_000))
		modelPingpong     = pingpong(model(64))
	)
	modelled := func(row int, work string, m metric, kind bench.Work, program string, size int, b bound) target {
		return target{row, onModel, fmt.Sprintf(work, units.Size(size)), m, modelProbe(model(size), kind, size), perftest(model(size), program, size), b}
	}
	sends := func(row, size int, b bound) target {
		return modelled(row, "model: %s messages", bandwidth, bench.OneWay, "ib_send_bw", size, b)
	}
	reads := func(size int, b bound) target {
		return modelled(27, "model: Post of 512 scattered reads of %s", bandwidth, bench.Scatter, "ib_read_bw", size, b)
	}
	blocks := func(size int, b bound) target {
		return modelled(34, "model: block lists of 512 pages of %s", bandwidth, bench.Blocks, "ib_read_bw", size, b)
	}
	rails := func(work string, kind bench.Work, program string, size int) target {
		ours, peer := modelProbe(model(size).withCards(4, 100), kind, size), perftest(model(size).withCards(1, 100), program, size)
		return target{33, onModel, fmt.Sprintf("model: %s of %s, 4 NICs to C's 1", work, units.Size(size)), bandwidth, ours, peer, atLeast(3.6)}
	}
	lesserSends := func(size int) target {
		work := fmt.Sprintf("model, no SRQ or memory windows: %s messages", units.Size(size))
		return target{37, onModel, work, bandwidth, modelProbe(model(size).lesser(), bench.OneWay, size), modelProbe(model(size), bench.OneWay, size), atLeast(0.8)}
	}
	lightLoad := func(transport string, perSecond int) target {
		work := fmt.Sprintf("%s: server's CPU at %d,000 requests a second", transport, perSecond/1000)
		ours := paced(perSecond, messages(transport, bench.RoundTrip, 64))
		return target{32, onHost, work, serverCPU, run(ours), run(paced(perSecond, tcpPing)), atMost(1.25)}
	}
	one := countProbe("one connection", oneWayPlan("rdma", 4*kib, 1))
	many := countProbe("Verbena", oneWayPlan("rdma", 4*kib, busyConns))
	growth := func(c counter) target {
		limit := atMost(1.2)
		limit.Floor = 0.1
		return target{38, onModel, fmt.Sprintf("model: 4KiB on 1,000 connections, %s", c), c.both(), many, one, limit}
	}
	// web gives the targets of one HTTP workload, which share their peer.
	web := func(text string, m metric, work httpWork, callers int) func(row int, n network, least float64) target {
		peer := calls(httpOn(plainTCP, work), callers)
		return func(row int, n network, least float64) target {
			return target{row, onHost, fmt.Sprintf("%s: net/http, %s", n.transport, text), m, calls(httpOn(n, work), callers), peer, atLeast(least)}
		}
	}
	var (
		webOne       = web("64 B, 1 caller", rate, httpEcho, 1)
		webMany      = web("64 B, 64 callers", rate, httpEcho, 64)
		webBody      = web("1 MiB bodies", bandwidth, httpBody, 1)
		webFile      = web("a served file of 16 MiB", bandwidth, httpFile, 1)
		webReconnect = web("a connection for each request", rate, httpReconnect, 1)
	)
	// service gives the targets of one gRPC workload, which share their peer.
	service := func(text string, m metric, size, callers int) func(row int, transport channel.Transport, least float64) target {
		peer := calls(serviceOnGRPC(size), callers)
		return func(row int, transport channel.Transport, least float64) target {
			ours := calls(serviceOnVerbena(transport, size), callers)
			return target{row, onHost, fmt.Sprintf("%s: vgrpc, %s", transport, text), m, ours, peer, atLeast(least)}
		}
	}
	var (
		serviceOne  = service("64 B, 1 caller", rate, callSize, 1)
		serviceMany = service("64 B, 64 callers", rate, callSize, 64)
		serviceBulk = service("1 MiB, 4 callers", bandwidth, mib, 4)
	)
	huge := sends(26, 16*mib, atLeast(0.9))
	return []target{
		{1, onHost, "shm: 64 B round trip, median", median, run(ping), run(tcpPing), atMost(1.0 / 40)},
		{2, onHost, "shm: 64 B round trip, median", median, run(ping), ucx("tag_lat", 64), atMost(1.25)},
		{3, onHost, "shm: the same, never spinning", median, sleepingPing, run(tcpPing), atMost(1)},
		{4, onHost, "shm: 64 B messages, batch calls", rate, shm(bench.Batched, 64), ucxRate, atLeast(2)},
		{5, onHost, "shm: 64 B messages, one call each", rate, shm(bench.OneWay, 64), ucxRate, atLeast(1)},
		{6, onHost, "shm: 64 KiB messages", bandwidth, shm(bench.OneWay, 64*kib), ucx("tag_bw", 64*kib), atLeast(2)},
		{6, onHost, "shm: 1 MiB messages", bandwidth, shm(bench.OneWay, mib), ucx("tag_bw", mib), atLeast(2)},
		{6, onHost, "shm: 64 MiB from the user's memory", bandwidth, shm(bench.OwnMemory, 64*mib), ucx("tag_bw", 64*mib), atLeast(0.9)},
		{7, onHost, "shm: net.Conn, 64 KiB writes", bandwidth, run(via(bench.Stream, messages("shm", bench.OneWay, 64*kib))), tcpBulk, atLeast(4)},
		{8, onHost, "shm: gRPC unary calls, 1 caller", rate, calls(grpcOn(shmStreams), 1), grpcOne, atLeast(2)},
		{8, onHost, "shm: gRPC unary calls, 64 callers", rate, calls(grpcOn(shmStreams), 64), grpcMany, atLeast(1)},
		{9, onHost, "shm: rpc calls of 64 B, 64 callers", rate, calls(rpcOnVerbena, 64), grpcMany, atLeast(30)},
		{10, onHost, "shm: row 1 beside 5,000 idle connections", median, run(besideIdle(5000, ping)), run(ping), atMost(1.2)},
		{11, onHost, "shm: round trip p99, every core busy", p99, run(besideBusy(0, ping)), run(besideBusy(0, tcpPing)), atMost(1.1)},
		{11, onHost, "shm: the same, GOMAXPROCS=1", p99, run(besideBusy(1, ping)), run(besideBusy(1, tcpPing)), atMost(1.1)},
		{11, onHost, "shm: time a 16 MiB message, every core busy", mean,
			run(besideBusy(0, messages("shm", bench.OneWay, 16*mib))), run(besideBusy(0, goTCP(bench.OneWay, 16*mib))), atMost(1.5)},

		{12, onRDMA, "rdma: 64 B round trip, mean", mean, run(rdmaPing), pingpong(site{}, "-e"), atMost(1.15)},
		{13, onRDMA, "rdma: the same, busy polling", mean, run(busyPoll(rdmaPing)), pingpong(site{}), atMost(1.15)},
		{14, onRDMA, "rdma: 64 KiB messages", bandwidth, rdma(bench.OneWay, 64*kib), perftest(site{}, "ib_send_bw", 64*kib), atLeast(0.9)},
		{14, onRDMA, "rdma: 1 MiB messages", bandwidth, rdma(bench.OneWay, mib), perftest(site{}, "ib_send_bw", mib), atLeast(0.9)},
		{15, onRDMA, "rdma: 64 B messages, one call each", rate, rdma(bench.OneWay, 64), perftest(site{}, "ib_send_bw", 64), atLeast(5)},
		{16, onRDMA, "rdma: one-sided reads of 64 KiB", bandwidth, rdma(bench.Read, 64*kib), perftest(site{}, "ib_read_bw", 64*kib), atLeast(0.95)},
		{16, onRDMA, "rdma: one-sided writes of 64 KiB", bandwidth, rdma(bench.Write, 64*kib), perftest(site{}, "ib_write_bw", 64*kib), atLeast(0.95)},

		{17, onHost, "tcp: 64 B round trip, median", median, tcp(bench.RoundTrip, 64), run(tcpPing), atMost(1)},
		{17, onHost, "tcp: 64 KiB messages", bandwidth, tcp(bench.OneWay, 64*kib), tcpBulk, atLeast(0.95)},
		{17, onHost, "tcp: 4 KiB messages on 100 connections", bandwidth,
			run(onConns(100, messages("tcp", bench.OneWay, 4*kib))), run(onConns(100, goTCP(bench.OneWay, 4*kib))), atLeast(0.9)},

		{18, onHost, "shm: allocations a round trip", allocs, run(ping), nil, atMost(0)},
		{18, onHost, "shm: allocations a round trip, never spinning", allocs, sleepingPing, nil, atMost(0)},
		{18, onHost, "shm: allocations a 64 B message", allocs, shm(bench.OneWay, 64), nil, atMost(0)},
		{18, onHost, "shm: allocations a 64 KiB message", allocs, shm(bench.OneWay, 64*kib), nil, atMost(0)},
		{18, onHost, "shm: allocations a read and its future", allocs, shm(bench.Read, 4*kib), nil, atMost(0)},
		{18, onHost, "shm: allocations a write and its future", allocs, shm(bench.Write, 4*kib), nil, atMost(0)},
		{18, onHost, "shm: allocations a block, in lists of 512", allocs, shm(bench.Blocks, 4*kib), nil, atMost(0)},
		{18, onHost, "tcp: allocations a round trip", allocs, tcp(bench.RoundTrip, 64), nil, atMost(0)},
		{18, onRDMA, "rdma: allocations a 64 B message", allocs, rdma(bench.OneWay, 64), nil, atMost(0)},
		{19, onRDMA, "rdma: calls into C a 64 B message", cCalls, rdma(bench.OneWay, 64), nil, atMost(0.25)},
		{20, onHost, "shm: completion events an acknowledging call", eventsPerAck, sleepingPing, nil, atLeast(32)},
		{20, onRDMA, "rdma: completion events an acknowledging call", eventsPerAck, run(neverSpin(rdmaPing)), nil, atLeast(32)},
		{21, onHost, "shm: CPU with 1,000 idle connections", cpuShare, idleProbe(idle("shm", 1000)), nil, atMost(1)},
		{22, onHost, "shm: heap, stacks and pools a connection, of 10,000", memory, crowd, nil, atMost(16)},
		{22, onHost, "shm: resident memory, with the queues", resident, crowd, nil, atMost(32)},
		{22, onHost, "shm: descriptors a connection", fds, crowd, nil, atMost(1)},
		{22, onHost, "shm: goroutines a connection", goroutines, crowd, nil, atMost(0)},
		{22, onHost, "shm: server's memory an idle peer process, of 48", serverMemory, footprintProbe(apart(idle("shm", 48))), nil, atMost(256)},

		{23, onModel, "model: 64 B round trip, mean", mean, modelProbe(model(64), bench.RoundTrip, 64), modelPingpong, atMost(1.4)},
		{23, onModel, "model: the same, on the verbs layer", mean, ourPingpong(model(64)), modelPingpong, atMost(1.4)},
		modelled(24, "model: %s messages, one call each", rate, bench.OneWay, "ib_send_bw", 64, atLeast(2)),
		sends(25, kib, atLeast(0.6)),
		sends(25, 4*kib, atLeast(0.6)),
		sends(25, 16*kib, atLeast(0.75)),
		sends(26, 64*kib, atLeast(0.9)),
		sends(26, 128*kib, atLeast(0.9)),
		sends(26, mib, atLeast(0.9)),
		huge,
		// perftest fills the link at 16 MiB, and would take longer than a probe may to fill its memory at 256.
		{26, onModel, "model: 256MiB messages, beside C's of 16MiB", bandwidth, modelProbe(model(256*mib), bench.OneWay, 256*mib), huge.peer, atLeast(0.9)},
		reads(16*kib, atLeast(0.8)),
		reads(64*kib, atLeast(0.95)),

		{28, onHost, "shm: row 1, second worst of 20 new pairs", median, secondWorstProbe(ping, 20), run(tcpPing), atMost(1.0 / 5)},
		{28, onRDMA, "shm: row 1 where the rdma rows run", median, run(ping), run(spinning(3*time.Millisecond, ping)), atMost(1.5)},

		webOne(29, shmStreams, 1.5),
		webMany(29, shmStreams, 1),
		webBody(29, shmStreams, 1),
		webFile(29, shmStreams, 1),
		webOne(30, tcpStreams, 0.95),
		webMany(30, tcpStreams, 0.95),
		webBody(30, tcpStreams, 0.95),
		webFile(30, tcpStreams, 0.95),
		{30, onHost, "tcp: gRPC unary calls, 1 caller", rate, calls(grpcOn(tcpStreams), 1), grpcOne, atLeast(0.95)},
		{30, onHost, "tcp: gRPC unary calls, 64 callers", rate, calls(grpcOn(tcpStreams), 64), grpcMany, atLeast(0.95)},
		webReconnect(31, shmStreams, 0.5),
		webReconnect(31, tcpStreams, 0.5),

		lightLoad("shm", 1000),
		lightLoad("shm", 10_000),
		lightLoad("tcp", 1000),
		lightLoad("tcp", 10_000),

		rails("messages", bench.OneWay, "ib_send_bw", 16*mib),
		rails("block lists", bench.Blocks, "ib_read_bw", 64*kib),
		blocks(4*kib, atLeast(0.7)),
		blocks(16*kib, atLeast(0.95)),

		serviceOne(35, channel.SHM, 8),
		serviceMany(35, channel.SHM, 6),
		serviceBulk(35, channel.SHM, 1.5),
		serviceOne(36, channel.TCP, 1.5),
		serviceMany(36, channel.TCP, 2),
		serviceBulk(36, channel.TCP, 1),

		{37, onModel, "model, no SRQ or memory windows: 64 B round trip, mean", mean,
			modelProbe(model(64).lesser(), bench.RoundTrip, 64), modelProbe(model(64), bench.RoundTrip, 64), atMost(1.2)},
		lesserSends(64 * kib),
		lesserSends(128 * kib),
		lesserSends(mib),
		lesserSends(16 * mib),

		growth(instructions),
		growth(locked),
		growth(copies),
		growth(callsIntoC),
		growth(systemCalls),

		{39, onHost, "shm: 1 MiB messages, every byte written and read", bandwidth,
			run(everyByte(messages("shm", bench.OneWay, mib))), run(everyByte(goTCP(bench.OneWay, mib))), atLeast(3)},
	}
}
