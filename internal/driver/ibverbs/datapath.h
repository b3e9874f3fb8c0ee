// The data path. Each function here is one crossing from Go, and returns with no lock held.
#pragma once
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

// vb_post posts a linked array of send or receive requests, each of size bytes. An error with a
// full count means that the requests are in the queue and the doorbell failed.
static inline struct vb_result vb_post(uintptr_t post, uintptr_t queue, uintptr_t wrs, int count, size_t size) {
	void *bad = NULL;
	int error = vb_errno(((int (*)(void *, void *, void **))post)((void *)queue, (void *)wrs, &bad));
	if (!bad) return (struct vb_result){count, error};
	// siw reports success for a list that it took in part.
	return (struct vb_result){((uintptr_t)bad - wrs) / size, error ? error : ENOMEM};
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

// vb_post_extended posts the list through the builders, which take all of it or none.
static inline int vb_post_extended(struct vb_qp_ex *qp, uintptr_t wrs) {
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
	return vb_errno(((int (*)(struct vb_qp_ex *))qp->wr_complete)(qp));
}

static inline int vb_poll(uintptr_t poll, struct vb_cq *cq, int count, struct vb_wc *wc) {
	return ((int (*)(struct vb_cq *, int, struct vb_wc *))poll)(cq, count, wc);
}

static inline int vb_arm(uintptr_t arm, struct vb_cq *cq, int solicited_only) {
	return vb_errno(((int (*)(struct vb_cq *, int))arm)(cq, solicited_only));
}

static inline void vb_ack(uintptr_t ack, struct vb_cq *cq, unsigned events) {
	((void (*)(struct vb_cq *, unsigned))ack)(cq, events);
}

// vb_events stores the CQ of each event, until limit is reached or the channel is empty.
static inline struct vb_result vb_events(uintptr_t get, struct vb_comp_channel *channel, uintptr_t *cqs, int limit) {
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
