// A stand-in for libibverbs that plays a kernel-bypass card at this processor's own speed. It is a
// timing model for benchmarks: dev/simnic builds it, and says what it assumes and leaves out.
//
// No thread plays the card. A post works out when its request would finish, and a poll hands out
// what has fallen due. Times are picoseconds since the world's epoch.
//
//   world.c    settings, and the memory that all processes share
//   device.c   devices and their attributes
//   memory.c   protection domains, regions and windows
//   queues.c   making and changing queues
//   send.c     posting to a send queue, and the link's timing
//   receive.c  posting receives, and polling
//   events.c   completion channels
#pragma once
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#pragma GCC visibility push(hidden)

enum {
	MAX_DEVICES = 8,
	MAX_CQS = 128,     // ever made, by all processes
	MAX_QPS = 1 << 16, // likewise
	MAX_SGE = 16,
	INBOX_BYTES = 4 << 20,
	MAX_PENDING = 1 << 15, // send completions on one queue
	// What travels of a send that is longer than settings.copy_limit.
	HEAD_BYTES = 64,
	TAIL_BYTES = 448,
	CACHE_LINE = 64,
	PAGE_BYTES = 4096,
	PS_PER_NS = 1000,
};

// A packet is one send on its way.
struct packet {
	uint64_t due;
	uint32_t size;    // in the inbox; 0 skips to the ring's start
	uint32_t length;  // of the send
	uint32_t carried; // bytes in data
	uint32_t to, from, imm, has_imm;
	char data[];
};

// An inbox holds the packets for the queue pairs that receive on one completion queue.
struct inbox {
	_Alignas(CACHE_LINE) atomic_flag lock; // among senders
	_Alignas(CACHE_LINE) _Atomic uint64_t written;
	_Alignas(CACHE_LINE) _Atomic uint64_t taken;
	_Alignas(CACHE_LINE) atomic_int armed;
	_Alignas(CACHE_LINE) int channel;
	_Alignas(CACHE_LINE) char ring[INBOX_BYTES];
};

// The world is what all processes share. It starts as zeros.
struct world {
	_Atomic uint64_t epoch; // seconds on the monotonic clock
	atomic_int cqs, qps, channels;
	int inbox_of[MAX_QPS];
	struct inbox inboxes[MAX_CQS];
};

struct settings {
	const char *folder;
	uint64_t epoch, latency, gbps, copy_limit, register_ns, page_ns, devices;
	bool no_srq, no_windows;
};

struct stats {
	_Atomic uint64_t registrations, binds, dry_polls;
	uint64_t link_bytes[MAX_DEVICES];
};

struct device {
	struct ibv_device base;
	int index;
	uint64_t out_free, in_free; // when each direction of the link is next idle
};

struct receive {
	uint64_t id;
	int count;
	struct ibv_sge sge[MAX_SGE];
};

struct receive_queue {
	atomic_flag lock;
	uint32_t size, posted, used;
	struct receive *slots;
};

struct srq {
	struct ibv_srq base;
	struct receive_queue queue;
};

struct qp {
	struct ibv_qp base;
	struct receive_queue own, *receives;
	struct ibv_qp_attr attr;
	struct ibv_qp_cap cap;
	int signal_all;
	uint32_t posted;
	_Atomic uint32_t retired;
	uint64_t last_due, reads_due;
};

struct send_completion {
	uint64_t due, id;
	struct qp *qp;
	uint32_t number, length;
	int opcode;
	bool flushed; // it is a receive's
};

struct cq {
	struct ibv_cq base;
	int index; // also of its inbox
	atomic_bool destroyed;
	atomic_flag lock;
	uint32_t added, polled;
	struct send_completion pending[MAX_PENDING];
};

extern struct world *world;
extern struct settings settings;
extern struct stats stats;
// This process's queues, by number.
extern struct qp *qps[MAX_QPS];
extern struct cq *cqs[MAX_CQS];

// The operations that verbs.h calls through a context.
int post_send(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **bad);
int post_recv(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *, struct ibv_recv_wr *, struct ibv_recv_wr **bad);
int poll_cq(struct ibv_cq *, int room, struct ibv_wc *);
int arm_cq(struct ibv_cq *, int solicited_only);
struct ibv_mw *alloc_mw(struct ibv_pd *, enum ibv_mw_type);
int dealloc_mw(struct ibv_mw *);

// raise_event writes to the channel of a completion queue, in any process, if the queue is armed.
void raise_event(int cq_index);

#pragma GCC visibility pop

static inline void lock(atomic_flag *flag) {
	while (atomic_flag_test_and_set_explicit(flag, memory_order_acquire)) {}
}

static inline void unlock(atomic_flag *flag) { atomic_flag_clear_explicit(flag, memory_order_release); }

static inline uint64_t later(uint64_t a, uint64_t b) { return a > b ? a : b; }

static inline uint64_t now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return ((t.tv_sec - settings.epoch) * 1000000000 + t.tv_nsec) * PS_PER_NS;
}

static inline void *refuse(int error) {
	errno = error;
	return NULL;
}

static inline struct device *device_of(struct ibv_context *context) { return (struct device *)context->device; }

static inline struct packet *packet_at(struct inbox *in, uint64_t position) {
	return (struct packet *)(in->ring + position % INBOX_BYTES);
}
