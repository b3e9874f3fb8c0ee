# make bench        every speed target beside its peer; the JSON goes to build/bench.json.
#                   ROWS=1,4-6 picks rows and WHERE=host, model or rdma a place; RUNS=9 repeats more.
# make bench-quick  every target and Go benchmark once and briefly, only to see that they work
# make bench-counts instructions, locked instructions, copies, calls into C and system calls for a message.
#                   LIBRARY=DIR counts those of another checkout. Callgrind's profiles go to build/counts.
# make bench-job    one job on the modelled card, for TIME (3s), with CPU profiles in build/client.prof and
#                   build/server.prof. Takes WORK (one-way), SIZE in bytes (64), CONNS (1) and TRANSPORT (rdma).
#                   WORK=blocks reads block lists. SIMNIC_DEVICES=4 SIMNIC_GBPS=100 gives each end four cards.
#                   UNDER='perf record -g -o build/perf.data' runs both processes under that instead.
# make bench-go     the Go benchmarks, for benchstat; takes BENCH (a regexp) and RUNS
# make bench-chart  redraw docs/performance.svg

BENCH ?= .
LIBRARY = .
TARGETS = build/targets $(if $(ROWS),-rows $(ROWS)) $(if $(WHERE),-where $(WHERE)) -guest dev/rxe-vm -simnic dev/simnic

.PHONY: bench bench-quick bench-counts bench-job bench-go bench-chart bench-runner

bench: bench-runner
	@$(TARGETS) $(if $(RUNS),-runs $(RUNS)) -json build/bench.json

# The driver relies on what the first test checks, so the model must keep to it as the kernel does.
bench-quick: bench-runner
	@VERBENA_TEST_RDMA=1 dev/simnic $(GO) test -count 1 -run Conformance/objects/closing_a_queue_discards ./internal/driver/ibverbs
	@$(TARGETS) -quick
	@$(GO) test -run '^$$' -bench . -benchtime 1x -short ./benchmarks

bench-counts: bench-runner
	@mkdir -p build/counts
	@build/targets -counts -simnic dev/simnic -runs $(or $(RUNS),1) -profiles build/counts

bench-job: WORK ?= one-way
bench-job: SIZE ?= 64
bench-job: CONNS ?= 1
bench-job: TRANSPORT ?= rdma
bench-job: TIME ?= 3s
bench-job: HOLLOW = $(if $(filter rdma,$(TRANSPORT)),true,false)
bench-job: bench-runner
	@[ $(SIZE) -le 256 ] || export SIMNIC_COPY=512; \
	dev/simnic $(UNDER) build/targets -duration $(TIME) $(if $(UNDER),,-profiles build) -job \
		'{"work":"$(WORK)","size":$(SIZE),"conns":$(CONNS),"hollow":$(HOLLOW),"settings":{"transport":"$(TRANSPORT)"}}'

bench-go:
	@$(GO) test -run '^$$' -bench '$(value BENCH)' -count $(or $(RUNS),1) -timeout 0 ./benchmarks

bench-chart: bench-runner
	@build/targets $(if $(RUNS),-runs $(RUNS)) -chart docs/performance.svg

# Only lockstep is built against LIBRARY. It has no DWARF, which valgrind takes seconds to read.
bench-runner:
	@for tool in ucx_perftest ib_send_bw ibv_rc_pingpong valgrind; do \
		command -v $$tool >/dev/null || dev/apt-need ucx-utils perftest ibverbs-utils valgrind || exit; \
	done
	@$(GO) build -C benchmarks/targets -o $(CURDIR)/build/targets .
	@cp benchmarks/targets/go.mod build/lockstep.mod && cp benchmarks/targets/go.sum build/lockstep.sum
	@$(GO) mod edit -replace github.com/verbena-rdma/verbena=$(abspath $(LIBRARY)) build/lockstep.mod
	@$(GO) build -C benchmarks/targets -mod=mod -modfile $(CURDIR)/build/lockstep.mod -ldflags=-w -o $(CURDIR)/build/lockstep ./lockstep
	@$(GO) build -o build/pingpong ./examples/pingpong
	@dev/simnic true
