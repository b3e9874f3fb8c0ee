// The data path. Each function here is one crossing from Go, and returns with no lock held.
#pragma once
#include <arpa/inet.h>
#include <errno.h>

#include "abi.h"

// vb_errno reads a provider's result: most return the error number, siw its negative or -1.
static inline int vb_errno(int result) {
	if (result == -1) return errno ? errno : EIO;
	return result < 0 ? -result : result;
}

struct vb_result {
	int count;
	int error;
};

// vb_count counts a crossing. One thread at a time writes a counter, so it needs no locked instruction.
static inline void vb_count(uint64_t *calls) {
	__atomic_store_n(calls, __atomic_load_n(calls, __ATOMIC_RELAXED) + 1, __ATOMIC_RELAXED);
}

// vb_post posts a list of send or receive requests, which are linked alike. With an error it counts
// those that the provider took: if that is all of them, the doorbell failed.
static inline struct vb_result vb_post(uint64_t *calls, uintptr_t post, uintptr_t queue, uintptr_t wrs) {
	vb_count(calls);
	void *bad = NULL;
	int error = ((int (*)(void *, void *, void **))post)((void *)queue, (void *)wrs, &bad);
	if (!error && !bad) return (struct vb_result){0, 0};
	// siw reports success for a list that it took in part.
	struct vb_result result = {0, error ? vb_errno(error) : ENOMEM};
	for (struct vb_recv_wr *wr = (void *)wrs; wr && wr != bad; wr = (void *)wr->next) result.count++;
	return result;
}

// vb_lend points the range at sge, if there is one, to data. That is Go's memory, which is pinned
// only during the crossing, so the range must be cleared again before it ends.
static inline void vb_lend(uintptr_t sge, const uint8_t *data) {
	if (sge) ((struct vb_sge *)sge)->addr = (uintptr_t)data;
}

// vb_post_send is vb_post for a list in which the range at sge stands for data.
static inline struct vb_result vb_post_send(
	uint64_t *calls, uintptr_t post, uintptr_t qp, uintptr_t wrs, uintptr_t sge, const uint8_t *data) {
	vb_lend(sge, data);
	struct vb_result result = vb_post(calls, post, qp, wrs);
	vb_lend(sge, NULL);
	return result;
}

#define VB_BUILD(builder, ...) ((void (*)(struct vb_qp_ex *, ##__VA_ARGS__))qp->wr_##builder)

// vb_build starts one request, and reports whether it carries data.
static inline int vb_build(struct vb_qp_ex *qp, const struct vb_send_wr *wr) {
	const struct vb_wr_rdma *rdma = &wr->wr.rdma;
	const struct vb_wr_atomic *atomic = &wr->wr.atomic;
	const struct vb_wr_bind *bind = &wr->bind_mw;
	switch (wr->opcode) {
	case VB_WR_SEND:
		VB_BUILD(send)(qp);
		return 1;
	case VB_WR_SEND_WITH_IMM:
		VB_BUILD(send_imm, uint32_t)(qp, wr->imm_data);
		return 1;
	case VB_WR_SEND_WITH_INV:
		VB_BUILD(send_inv, uint32_t)(qp, wr->imm_data);
		return 1;
	case VB_WR_RDMA_WRITE:
		VB_BUILD(rdma_write, uint32_t, uint64_t)(qp, rdma->rkey, rdma->remote_addr);
		return 1;
	case VB_WR_RDMA_WRITE_WITH_IMM:
		VB_BUILD(rdma_write_imm, uint32_t, uint64_t, uint32_t)(qp, rdma->rkey, rdma->remote_addr, wr->imm_data);
		return 1;
	case VB_WR_RDMA_READ:
		VB_BUILD(rdma_read, uint32_t, uint64_t)(qp, rdma->rkey, rdma->remote_addr);
		return 1;
	case VB_WR_ATOMIC_CMP_AND_SWP:
		VB_BUILD(atomic_cmp_swp, uint32_t, uint64_t, uint64_t, uint64_t)
		(qp, atomic->rkey, atomic->remote_addr, atomic->compare_add, atomic->swap);
		return 1;
	case VB_WR_ATOMIC_FETCH_AND_ADD:
		VB_BUILD(atomic_fetch_add, uint32_t, uint64_t, uint64_t)
		(qp, atomic->rkey, atomic->remote_addr, atomic->compare_add);
		return 1;
	case VB_WR_LOCAL_INV:
		VB_BUILD(local_inv, uint32_t)(qp, wr->imm_data);
		break;
	case VB_WR_BIND_MW:
		VB_BUILD(bind_mw, void *, uint32_t, const void *)(qp, (void *)bind->mw, bind->rkey, &bind->bind_info);
		break;
	// The classic request has no fields for the last two, so they borrow others.
	case VB_WR_ATOMIC_WRITE:
		VB_BUILD(atomic_write, uint32_t, uint64_t, const void *)
		(qp, atomic->rkey, atomic->remote_addr, &atomic->compare_add);
		break;
	case VB_WR_FLUSH:
		VB_BUILD(flush, uint32_t, uint64_t, size_t, uint8_t, uint8_t)
		(qp, rdma->rkey, rdma->remote_addr, bind->bind_info.length, bind->bind_info.mw_access_flags, VB_FLUSH_RANGE);
		break;
	}
	return 0;
}

// vb_post_extended is vb_post_send through the builders, which take all of the list or none.
static inline int vb_post_extended(uint64_t *calls, uintptr_t builder, uintptr_t wrs, uintptr_t lent, const uint8_t *data) {
	struct vb_qp_ex *qp = (void *)builder;
	vb_count(calls);
	vb_lend(lent, data);
	VB_BUILD(start)(qp);
	for (const struct vb_send_wr *wr = (void *)wrs; wr; wr = (void *)wr->next) {
		qp->wr_id = wr->wr_id;
		qp->wr_flags = wr->send_flags;
		if (!vb_build(qp, wr)) continue;
		if (qp->qp_base.qp_type == VB_QPT_UD) {
			const struct vb_wr_ud *ud = &wr->wr.ud;
			VB_BUILD(set_ud_addr, void *, uint32_t, uint32_t)(qp, (void *)ud->ah, ud->remote_qpn, ud->remote_qkey);
		}
		const struct vb_sge *sge = (void *)wr->sg_list;
		if (wr->send_flags & VB_SEND_INLINE) {
			VB_BUILD(set_inline_data, void *, size_t)(qp, (void *)(uintptr_t)sge->addr, sge->length);
		} else if (wr->num_sge == 1) {
			VB_BUILD(set_sge, uint32_t, uint64_t, uint32_t)(qp, sge->lkey, sge->addr, sge->length);
		} else {
			VB_BUILD(set_sge_list, size_t, const struct vb_sge *)(qp, wr->num_sge, sge);
		}
	}
	int error = vb_errno(((int (*)(struct vb_qp_ex *))qp->wr_complete)(qp));
	vb_lend(lent, NULL);
	return error;
}

// A vb_completion is a driver.WC.
struct vb_completion {
	uint64_t id;
	uint8_t status, op, flags, service_level;
	uint32_t vendor, length, imm, qp, source_qp;
	uint16_t source_lid, pkey_index;
	uint8_t path_bits;
};

// vb_convert copies a completion. Invalidated is the provider's flag for IBV_WC_WITH_INV.
static inline void vb_convert(struct vb_completion *restrict to, const struct vb_wc *restrict wc, unsigned invalidated) {
	to->id = wc->wr_id;
	to->status = wc->status;
	to->op = wc->opcode;
	to->flags = wc->wc_flags & (VB_WC_GRH | VB_WC_WITH_IMM);
	to->service_level = wc->sl;
	to->vendor = wc->vendor_err;
	to->length = wc->byte_len;
	to->imm = wc->imm_data;
	to->qp = wc->qp_num;
	to->source_qp = wc->src_qp;
	to->source_lid = wc->slid;
	to->pkey_index = wc->pkey_index;
	to->path_bits = wc->dlid_path_bits;
	if (wc->wc_flags & VB_WC_WITH_IMM) to->imm = ntohl(wc->imm_data);
	if (wc->wc_flags & invalidated) to->flags |= VB_WC_WITH_INV;
}

// A vb_poller is what it takes to poll one completion queue.
struct vb_poller {
	uintptr_t poll, cq;
	unsigned invalidated;
};

// vb_poll polls until it has completions or an error, or has tried often enough. The provider
// stores them in polled, and to has as much room.
static inline int vb_poll(uint64_t *calls, const struct vb_poller *poller, struct vb_wc *polled,
	struct vb_completion *to, int room, ptrdiff_t tries) {
	vb_count(calls);
	int count;
	do {
		count = ((int (*)(void *, int, struct vb_wc *))poller->poll)((void *)poller->cq, room, polled);
	} while (count == 0 && tries-- > 1);
	for (int i = 0; i < count; i++) vb_convert(&to[i], &polled[i], poller->invalidated);
	return count;
}

static inline int vb_arm(uint64_t *calls, uintptr_t arm, struct vb_cq *cq, int solicited_only) {
	vb_count(calls);
	return vb_errno(((int (*)(struct vb_cq *, int))arm)(cq, solicited_only));
}

static inline void vb_ack(uint64_t *calls, uintptr_t ack, struct vb_cq *cq, unsigned events) {
	vb_count(calls);
	((void (*)(struct vb_cq *, unsigned))ack)(cq, events);
}

// vb_events stores the CQ of each event, until limit is reached or the channel is empty.
static inline struct vb_result vb_events(
	uint64_t *calls, uintptr_t get, struct vb_comp_channel *channel, uintptr_t *cqs, int limit) {
	vb_count(calls);
	struct vb_result result = {0, 0};
	while (result.count < limit) {
		void *cq, *tag;
		if (((int (*)(void *, void **, void **))get)(channel, &cq, &tag) == 0) {
			cqs[result.count++] = (uintptr_t)cq;
		} else if (errno != EINTR) {
			result.error = errno == EAGAIN ? 0 : errno;
			break;
		}
	}
	return result;
}
