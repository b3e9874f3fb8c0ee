// Protection domains, regions and windows. They cost time, and protect nothing.
#include "model.h"

#undef ibv_reg_mr

// The low byte of a key is the user's.
static uint32_t new_key(void) {
	static _Atomic uint32_t keys;
	return ++keys << 8;
}

static void spin(uint64_t ns) {
	for (uint64_t end = now() + ns * PS_PER_NS; now() < end;) {}
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
	struct ibv_pd *pd = calloc(1, sizeof *pd);
	pd->context = context;
	return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
	free(pd);
	return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access) {
	struct ibv_mr *mr = malloc(sizeof *mr);
	uint32_t key = new_key();
	*mr = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = address, .length = length, .lkey = key, .rkey = key};
	stats.registrations++;
	spin(settings.register_ns + length / PAGE_BYTES * settings.page_ns);
	return mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access) {
	return ibv_reg_mr_iova2(pd, address, length, 0, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
	free(mr);
	return 0;
}

struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type) {
	struct ibv_mw *mw = malloc(sizeof *mw);
	*mw = (struct ibv_mw){.context = pd->context, .pd = pd, .rkey = new_key(), .type = type};
	spin(settings.register_ns);
	return mw;
}

int dealloc_mw(struct ibv_mw *mw) {
	free(mw);
	return 0;
}
