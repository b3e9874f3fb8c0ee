# make test-families  the channel and fault suites on the soft device, as it plays each family of NICs
# make test-lesser    the channel, rpc and two-guest suites on real RDMA without shared receive queues and
#                     memory windows: at both ends, and at one

FAMILIES ?= mlx5 broadcom intel amd azure
FAMILY_TIMEOUT ?= 5m
FAMILY_RUNS = $(foreach family,$(FAMILIES),$(family)/channel $(family)/internal/faulttest)

.PHONY: test-families family-tests $(FAMILY_RUNS) test-lesser

# The suites mostly wait, so they all run at once.
test-families:
	@$(MAKE) --no-print-directory --keep-going --jobs --output-sync $(FAMILY_RUNS)

family-tests:
	@CGO_ENABLED=0 $(GO) test -c -o build/families/ ./channel ./internal/faulttest

$(FAMILY_RUNS): FAMILY = $(firstword $(subst /, ,$@))
$(FAMILY_RUNS): family-tests
	@cd $(@:$(FAMILY)/%=%) && printf '%s: ' $@ && VERBENA_TEST_FAMILY=$(FAMILY) $(CURDIR)/build/families/$(@F).test -test.timeout $(FAMILY_TIMEOUT)

test-lesser: export VERBENA_TEST_DISABLE = srq,windows
test-lesser: export TEST_TIMEOUT = 10m
test-lesser:
	@set -e; for one_end in 0 1; do \
		export VERBENA_TEST_ONE_END=$$one_end; \
		dev/test-rdma -s tests -s faults channel rpc; \
	done
