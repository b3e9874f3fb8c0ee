# make fuzz  run each fuzz target in turn. FUZZTIME is a duration or a count such as 500x, and FUZZ
#            a regexp that picks targets.

FUZZTIME ?= 10m
FUZZ ?= .

.PHONY: fuzz

fuzz:
	@set -e; grep -rHoE --include='*_test.go' '^func Fuzz\w+' . | sed -E 's|/[^/]+:func | |' | grep -E '$(value FUZZ)' | \
	while read -r package target; do \
		echo "$$package $$target"; \
		$(GO) test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) $$package; \
	done
