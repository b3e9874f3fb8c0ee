# make test-arm64        the tests of the rings, shm, the soft device and the waiting code, built for arm64 and run
#                        by QEMU's user mode, which is installed if it is missing. PKGS picks other packages.
# make test-arm64-quick  the same, with fewer random cases, and only the soft device's tests of its ring

QEMU_ARM64 ?= qemu-aarch64
ARM64_PACKAGES = ./internal/mem ./internal/transport/shm ./internal/completion ./internal/epoll ./reactor
ARM64_SOFT_RING = OldPayload|Sleeper|OtherRing|ShareALink|BothEndsDial|IdleLinksGoCold

# These check what QEMU does not emulate, and run natively in make test. It ignores madvise,
ARM64_NATIVE = AForkedChildGetsNo|AnIdleRingGivesItsPagesBack|OneHeldLoanDoesNotKeep|ReadOnlyMemoryIsNotRegistered
# keeps the descriptors that do not fit a control message,
ARM64_NATIVE := $(ARM64_NATIVE)|BadGreetingsAreDropped
# and cannot start a test's child process.
ARM64_NATIVE := $(ARM64_NATIVE)|AnotherUserIsRefused|SharedMemoryThatCannotBeReserved|TwoProcessesExchange|KilledPeerFailsRequests

arm64_test = CGO_ENABLED=0 GOOS=linux GOARCH=arm64 $(GO) test $(TESTFLAGS) -exec $(QEMU_ARM64) -skip '^Test($(ARM64_NATIVE))'

.PHONY: test-arm64 test-arm64-quick qemu-arm64

test-arm64: qemu-arm64
	@$(arm64_test) $(or $(PKGS),$(ARM64_PACKAGES) ./internal/driver/soft ./internal/transport/packet ./buffer)

test-arm64-quick: qemu-arm64
	@$(arm64_test) -short $(ARM64_PACKAGES)
	@$(arm64_test) -run '$(ARM64_SOFT_RING)' ./internal/driver/soft

qemu-arm64:
	@command -v $(QEMU_ARM64) >/dev/null || dev/apt-need qemu-user
