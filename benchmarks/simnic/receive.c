// Posting receives, and polling.
#include "model.h"
#include "payload.h"

static int add_receives(struct receive_queue *queue, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
	lock(&queue->lock);
	for (; wr && queue->posted - queue->used < queue->size; wr = wr->next) {
		struct receive *slot = &queue->slots[queue->posted++ % queue->size];
		slot->id = wr->wr_id, slot->count = wr->num_sge;
		memcpy(slot->sge, wr->sg_list, wr->num_sge * sizeof *wr->sg_list);
	}
	unlock(&queue->lock);
	if (wr) *bad = wr;
	return wr ? ENOMEM : 0;
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
	return add_receives(&((struct qp *)qp)->own, wr, bad);
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
	return add_receives(&((struct srq *)srq)->queue, wr, bad);
}

// deliver puts a packet in the next receive, and reports whether one was posted.
static bool deliver(struct qp *qp, struct packet *p, struct ibv_wc *wc) {
	struct receive_queue *queue = qp->receives;
	lock(&queue->lock);
	bool ready = queue->used != queue->posted;
	if (ready) {
		struct receive *slot = &queue->slots[queue->used++ % queue->size];
		copy_payload(slot->sge, slot->count, p, SCATTER);
		*wc = (struct ibv_wc){.wr_id = slot->id, .opcode = IBV_WC_RECV, .byte_len = p->length, .qp_num = p->to,
			.src_qp = p->from, .imm_data = p->imm, .wc_flags = p->has_imm ? IBV_WC_WITH_IMM : 0};
	} else {
		stats.dry_polls++;
	}
	unlock(&queue->lock);
	return ready;
}

static int poll_sends(struct cq *cq, uint64_t time, int room, struct ibv_wc *wc) {
	int n = 0;
	for (; n < room && cq->polled != cq->added; cq->polled++) {
		struct send_completion *done = &cq->pending[cq->polled % MAX_PENDING];
		if (done->due > time) break;
		uint32_t qp_num = done->qp->base.qp_num;
		if (!qps[qp_num]) continue; // destroyed
		if (done->flushed) {
			wc[n++] = (struct ibv_wc){.wr_id = done->id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = qp_num};
			continue;
		}
		atomic_store_explicit(&done->qp->retired, done->number, memory_order_relaxed);
		wc[n++] = (struct ibv_wc){.wr_id = done->id, .opcode = done->opcode, .byte_len = done->length, .qp_num = qp_num};
	}
	return n;
}

// A packet that finds no receive stays, and holds up those behind it.
static int poll_inbox(struct inbox *in, uint64_t time, int room, struct ibv_wc *wc) {
	uint64_t first = atomic_load_explicit(&in->taken, memory_order_relaxed), at = first, end = in->written;
	int n = 0;
	while (n < room && at != end) {
		struct packet *p = packet_at(in, at);
		if (p->size == 0) {
			at += INBOX_BYTES - at % INBOX_BYTES;
			continue;
		}
		if (p->due > time) break;
		struct qp *qp = qps[p->to];
		if (qp && qp->base.state != IBV_QPS_ERR) {
			if (!deliver(qp, p, &wc[n])) break;
			n++;
		}
		at += p->size;
	}
	if (at != first) atomic_store_explicit(&in->taken, at, memory_order_release);
	return n;
}

int poll_cq(struct ibv_cq *base, int room, struct ibv_wc *wc) {
	struct cq *cq = (struct cq *)base;
	uint64_t time = now();
	lock(&cq->lock);
	int n = poll_sends(cq, time, room, wc);
	n += poll_inbox(&world->inboxes[cq->index], time, room - n, wc + n);
	unlock(&cq->lock);
	return n;
}
