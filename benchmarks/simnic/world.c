// Settings, and the memory that all processes share.
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

struct world *world;
struct settings settings;
struct stats stats;

static uint64_t setting(const char *name, uint64_t usual, uint64_t least, uint64_t most) {
	const char *text = getenv(name);
	if (!text || !*text) return usual;
	char *end;
	uint64_t value = strtoull(text, &end, 10);
	if (*end || value < least || value > most) {
		fprintf(stderr, "simnic: %s is %s, and must be a number from %lu to %lu\n", name, text, least, most);
		exit(2);
	}
	return value;
}

static void read_settings(void) {
	settings.latency = setting("SIMNIC_LATENCY_NS", 1000, 0, INT_MAX) * PS_PER_NS;
	settings.gbps = setting("SIMNIC_GBPS", 400, 1, INT_MAX);
	settings.copy_limit = later(setting("SIMNIC_COPY", 8704, 0, INBOX_BYTES / 4), HEAD_BYTES + TAIL_BYTES);
	settings.register_ns = setting("SIMNIC_REGISTER_NS", 30000, 0, INT_MAX);
	settings.page_ns = setting("SIMNIC_PAGE_NS", 100, 0, INT_MAX);
	settings.devices = setting("SIMNIC_DEVICES", 1, 1, MAX_DEVICES);
	settings.no_srq = getenv("SIMNIC_NO_SRQ");
	settings.no_windows = getenv("SIMNIC_NO_WINDOWS");
}

static void map_world(void) {
	char path[PATH_MAX];
	snprintf(path, sizeof path, "%s/world", settings.folder);
	int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (fd < 0 || ftruncate(fd, sizeof *world) ||
		(world = mmap(NULL, sizeof *world, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED) {
		fprintf(stderr, "simnic: %s: %m\n", path);
		exit(2);
	}
	close(fd);
}

// The first process sets the epoch, since picoseconds since boot would overflow in 213 days.
static void agree_on_epoch(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	uint64_t unset = 0;
	atomic_compare_exchange_strong(&world->epoch, &unset, t.tv_sec);
	settings.epoch = world->epoch;
}

// Outside a world the library has no devices.
__attribute__((constructor)) static void join_world(void) {
	if (!(settings.folder = getenv("SIMNIC_WORLD"))) return;
	read_settings();
	map_world();
	agree_on_epoch();
}

__attribute__((destructor)) static void print_stats(void) {
	if (!getenv("SIMNIC_STATS") || !stats.registrations) return;
	fprintf(stderr, "simnic: %lu registrations, %lu binds, %lu polls that found a message and no receive; bytes:",
		(uint64_t)stats.registrations, (uint64_t)stats.binds, (uint64_t)stats.dry_polls);
	for (uint64_t i = 0; i < settings.devices; i++) fprintf(stderr, " %lu", stats.link_bytes[i]);
	fputc('\n', stderr);
}
