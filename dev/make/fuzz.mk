# make fuzz        run each fuzz target in turn for FUZZTIME; FUZZ is a regexp that picks targets
# make fuzz-quick  a few hundred new inputs for each, with no instrumented build to wait for

FUZZTIME ?= 10m
FUZZ ?= .

# $(call each_fuzz_target,COMMAND) runs COMMAND with $$package and $$target set.
each_fuzz_target = set -e; grep -rHoE --include='*_test.go' '^func Fuzz\w+' . | sed -E 's|/[^/]+:func | |' | \
	grep -E '$(value FUZZ)' | while read -r package target; do echo "$$package $$target"; $(1); done

.PHONY: fuzz fuzz-quick

fuzz:
	@$(call each_fuzz_target,$(GO) test -C $$package -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 20x </dev/null)

fuzz-quick:
	@$(call each_fuzz_target,binary=$(CURDIR)/build/fuzz.test; $(GO) test -C $$package -c -o $$binary; \
		(cd $$package && $$binary -test.run '^$$' -test.fuzz "^$$target\$$" -test.fuzztime 500x -test.fuzzminimizetime 1x \
			-test.fuzzcachedir $(CURDIR)/build/fuzz-cache </dev/null))
