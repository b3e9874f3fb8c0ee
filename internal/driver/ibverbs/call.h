// Go cannot call a C function pointer, so each signature that the set-up path needs has a caller
// here, which takes the function first.
#pragma once
#include "abi.h"

#define VB_LIST(...) __VA_ARGS__
#define VB_CALLER(result, name, parameters, ...) \
	static inline result vb_##name(uintptr_t function, VB_LIST parameters) { \
		return ((result(*) parameters)function)(__VA_ARGS__); \
	}

VB_CALLER(void *, make, (void *parent), parent)
VB_CALLER(void *, make_with, (void *parent, void *attr), parent, attr)
VB_CALLER(int, act, (void *object), object)
VB_CALLER(int, act_with, (void *object, void *attr), object, attr)
VB_CALLER(int, modify, (void *object, void *attr, int mask), object, attr, mask)
VB_CALLER(void *, alloc_mw, (void *pd, int type), pd, type)
VB_CALLER(int, query_device_ex, (void *context, void *input, struct vb_device_attr_ex *attr, size_t size),
	context, input, attr, size)
VB_CALLER(int, query_port, (void *context, uint8_t port, struct vb_port_attr *attr), context, port, attr)
VB_CALLER(int, query_port_ex, (void *context, uint8_t port, struct vb_port_attr *attr, size_t size),
	context, port, attr, size)
VB_CALLER(ptrdiff_t, query_gid_table,
	(void *context, struct vb_gid_entry *entries, size_t count, uint32_t flags, size_t size),
	context, entries, count, flags, size)
VB_CALLER(int, query_gid,
	(void *context, uint32_t port, uint32_t index, struct vb_gid_entry *entry, uint32_t flags, size_t size),
	context, port, index, entry, flags, size)
VB_CALLER(int, query_pkey, (void *context, uint8_t port, int index, void *key), context, port, index, key)
VB_CALLER(struct vb_mr *, reg_mr, (void *pd, uintptr_t start, size_t length, uint64_t iova, unsigned access),
	pd, start, length, iova, access)
VB_CALLER(struct vb_cq *, create_cq, (void *context, int entries, uintptr_t tag, void *channel, int vector),
	context, entries, tag, channel, vector)
VB_CALLER(int, query_qp, (void *qp, struct vb_qp_attr *attr, int mask, struct vb_qp_init_attr *init),
	qp, attr, mask, init)
VB_CALLER(int, multicast, (void *qp, struct vb_gid *group, uint16_t lid), qp, group, lid)
VB_CALLER(int, init_ah_from_wc, (void *context, uint8_t port, struct vb_wc *wc, void *grh, struct vb_ah_attr *attr),
	context, port, wc, grh, attr)

static inline void vb_release(uintptr_t function, void *object) { ((void (*)(void *))function)(object); }
