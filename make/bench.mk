# make bench        every speed target beside its peer; the JSON goes to build/bench.json.
#                   ROWS=1,4-6 picks rows, WHERE=host or WHERE=rdma picks a place, RUNS=9 repeats more.
# make bench-quick  every target and Go benchmark once and briefly, only to see that they work
# make bench-go     the Go benchmarks, for benchstat; takes BENCH (a regexp) and RUNS
# make bench-chart  redraw docs/performance.svg

BENCH ?= .
TARGETS = build/targets $(if $(ROWS),-rows $(ROWS)) $(if $(WHERE),-where $(WHERE)) -guest scripts/rxe-vm

.PHONY: bench bench-quick bench-go bench-chart bench-runner

bench: bench-runner
	@$(TARGETS) $(if $(RUNS),-runs $(RUNS)) -json build/bench.json

bench-quick: bench-runner
	@$(TARGETS) -quick
	@$(GO) test -run '^$$' -bench . -benchtime 1x -short ./benchmarks

bench-go:
	@$(GO) test -run '^$$' -bench '$(value BENCH)' -count $(or $(RUNS),1) -timeout 0 ./benchmarks

bench-chart: bench-runner
	@build/targets $(if $(RUNS),-runs $(RUNS)) -chart docs/performance.svg

bench-runner:
	@for tool in ucx_perftest ib_send_bw ibv_rc_pingpong; do \
		command -v $$tool >/dev/null || scripts/apt-need ucx-utils perftest ibverbs-utils || exit; \
	done
	@$(GO) build -C benchmarks/targets -o $(CURDIR)/build/targets .
