# make test-pages        the memory and channel tests, playing kernels with pages of 16 and 64 KiB (see internal/page).
#                        PAGE_SIZES=65536 picks a size, and PKGS other packages. make -j runs the sizes together.
# make test-pages-quick  the same, but with 16 KiB only those of the channel's tests that are about memory

PAGE_SIZES ?= 16384 65536
PAGE_TARGETS = $(addprefix test-pages-,$(sort $(PAGE_SIZES) 65536))
PAGE_MEMORY_PACKAGES = ./internal/page ./internal/mem ./buffer ./internal/transport/shm
PAGE_MEMORY_TESTS = EverySize|LargeMessagesCross|Memlock|Pinned

# $(call page_test,SIZE) is go test with such pages. After make test-nocgo it only has to link.
page_test = CGO_ENABLED=0 VERBENA_TEST_PAGE_SIZE=$(1) $(GO) test $(TESTFLAGS) \
	-ldflags '-X github.com/verbena-rdma/verbena/internal/page.played=$(1)'

.PHONY: test-pages test-pages-quick test-pages-sample $(PAGE_TARGETS)

test-pages: $(addprefix test-pages-,$(PAGE_SIZES))
test-pages-quick: test-pages-65536 test-pages-sample

$(PAGE_TARGETS): test-pages-%:
	@echo "pages of $* bytes" && $(call page_test,$*) $(or $(PKGS),$(PAGE_MEMORY_PACKAGES) ./channel)

test-pages-sample:
	@echo "pages of 16384 bytes" && $(call page_test,16384) $(PAGE_MEMORY_PACKAGES) && \
		$(call page_test,16384) -run '$(PAGE_MEMORY_TESTS)' ./channel
