# make test-pages  the memory and channel tests, playing kernels with pages of 16 and 64 KiB (see internal/page).
#                  PAGE_SIZES=65536 picks a size, and PKGS other packages. make -j runs the sizes together.

PAGE_SIZES ?= 16384 65536
PAGE_TARGETS = $(addprefix test-pages-,$(PAGE_SIZES))
PAGE_PACKAGES = ./internal/page ./internal/mem ./buffer ./internal/transport/shm ./channel

.PHONY: test-pages $(PAGE_TARGETS)

test-pages: $(PAGE_TARGETS)

# After make test-nocgo this only has to link.
$(PAGE_TARGETS): test-pages-%:
	@echo "pages of $* bytes"
	@CGO_ENABLED=0 VERBENA_TEST_PAGE_SIZE=$* $(GO) test $(TESTFLAGS) \
		-ldflags '-X github.com/verbena-rdma/verbena/internal/page.played=$*' $(or $(PKGS),$(PAGE_PACKAGES))
