# make test        every module's tests, with the race detector; needs only Go and a C compiler
# make test-nocgo  the same with CGO_ENABLED=0, and so without the race detector
# make test-rdma   the tests on real RDMA; takes STAGES, PKGS and RUN (see dev/test-rdma)
# make vet         go vet, with and without cgo
# make lint        golangci-lint
# make cross       compile everything, tests too, for other platforms
#
# Further targets live in dev/make/*.mk.

GO ?= go
GOLANGCI_LINT ?= golangci-lint
TESTFLAGS ?= -timeout 10m
PLATFORMS ?= linux/arm64 darwin/arm64 windows/amd64

MODULES := $(patsubst %/go.mod,%,$(shell find . \( -name '.?*' -o -name build -o -name testdata \) -prune -o -name go.mod -print | sort))

# $(call in_modules,COMMAND) runs COMMAND in every module, and fails at the end if any run did.
in_modules = status=0; for module in $(MODULES); do (cd $$module && $(1)) || status=1; done; exit $$status

.PHONY: test test-nocgo test-rdma vet lint cross

test:
	@$(call in_modules,$(GO) test -race $(TESTFLAGS) ./...)

test-nocgo:
	@$(call in_modules,CGO_ENABLED=0 $(GO) test $(TESTFLAGS) ./...)

test-rdma:
	@dev/test-rdma $(addprefix -s ,$(STAGES)) $(if $(RUN),-r '$(value RUN)') $(PKGS)

vet:
	@$(call in_modules,$(GO) vet ./... && CGO_ENABLED=0 $(GO) vet ./...)

# The linter's cache holds paths, so one that is shared with another checkout reports on that one.
lint: export GOLANGCI_LINT_CACHE = $(CURDIR)/build/lint-cache
lint:
	@command -v $(GOLANGCI_LINT) >/dev/null || { echo "make lint needs golangci-lint 2 on PATH, or its path in GOLANGCI_LINT" >&2; exit 1; }
	@$(call in_modules,$(GOLANGCI_LINT) run --config $(CURDIR)/.golangci.yml ./...)

# go vet type-checks the tests too, which go build would leave out.
cross:
	@set -e; for platform in $(PLATFORMS); do \
		echo $$platform; \
		export CGO_ENABLED=0 GOOS=$${platform%/*} GOARCH=$${platform#*/}; \
		($(call in_modules,$(GO) vet ./...)); \
	done

-include dev/make/*.mk
