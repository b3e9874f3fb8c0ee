# make memcheck  run the pingpong under valgrind, on real RDMA

.PHONY: memcheck

memcheck:
	@dev/memcheck
