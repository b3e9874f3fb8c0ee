# make test-long  the tests at full size: 1 GiB messages, 256 MiB through the examples, 10,000 connections
# make test-shake the race suite 20 times, shuffled, on 1, 2 and 8 processors

.PHONY: test-long test-shake

test-long:
	@$(call in_modules,VERBENA_TEST_LONG=1 $(GO) test -timeout 30m ./...)
	@VERBENA_TEST_LONG=1 TEST_TIMEOUT=30m RXE_TIMEOUT=3600 RXE_MEM=6G dev/test-rdma -s tests
# Soft-RoCE on the default kernel registers at most 1 GiB as one region.
	@VERBENA_TEST_HUGE=1 RXE_KERNEL=linux-image-amd64 RXE_MEM=6G dev/test-rdma -r TestAGrantMayBeLarger channel

test-shake:
	@$(call in_modules,$(GO) test -race -count 20 -cpu 1$(comma)2$(comma)8 -shuffle on -timeout 2h ./...)

comma := ,
