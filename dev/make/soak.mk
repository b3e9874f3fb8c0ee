# make soak  several processes trade checksummed traffic, with churn, cancellations and kills.
#            TRANSPORT is shm, tcp or rdma, which runs in a guest on a host with no device.
#            DURATION=20m sets the time, RATE=2000 limits each process's messages a second, and
#            SOAKFLAGS passes other flags (see build/soak-shm -h). SOAKFLAGS='-nics 3' plays NICs
#            that fail and return under the connections' rails.

SOAK_TRANSPORT = $(or $(TRANSPORT),shm)
SOAK_PROGRAM = build/soak-$(SOAK_TRANSPORT)
# The soak finds its own stalls, so the guest has no time limit.
SOAK_GUEST = $(if $(filter rdma,$(SOAK_TRANSPORT)),$(if $(wildcard /sys/class/infiniband_verbs/uverbs*),,RXE_TIMEOUT=$${RXE_TIMEOUT:-0} dev/rxe-vm))

.PHONY: soak

soak:
	@$(GO) build -o $(SOAK_PROGRAM) ./internal/cmd/soak
	@$(SOAK_GUEST) $(SOAK_PROGRAM) -transport $(SOAK_TRANSPORT) -duration $(or $(DURATION),1m) -rate $(or $(RATE),0) $(SOAKFLAGS)
