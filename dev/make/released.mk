# make test-released  the first release against this tree, as client and as server.
#                     TRANSPORTS="shm tcp" picks transports; rdma runs in a guest on a host with no device.

.PHONY: test-released

test-released:
	@GO=$(GO) dev/test-released $(TRANSPORTS)
