// Posting to a send queue, and the link's timing.
#include "model.h"
#include "payload.h"

enum { MTU_BYTES = 4096, HEADER_BYTES = 58 };

// occupy takes one direction of the link for a message, and returns when its last byte has left.
static uint64_t occupy(uint64_t *free_at, uint64_t from, uint64_t length) {
	uint64_t bits = (length + HEADER_BYTES * (length / MTU_BYTES + 1)) * 8;
	return *free_at = later(*free_at, from) + bits * PS_PER_NS / settings.gbps;
}

// transmit puts a send in the peer's inbox. It spins while that is full.
static void transmit(struct qp *qp, struct ibv_send_wr *wr, uint32_t length, uint64_t due) {
	static _Thread_local uint64_t seen_taken[MAX_CQS]; // spares the receiver's cache line
	int index = world->inbox_of[qp->attr.dest_qp_num];
	struct inbox *in = &world->inboxes[index];
	uint32_t carried = length <= settings.copy_limit ? length : HEAD_BYTES + TAIL_BYTES;
	uint32_t size = (sizeof(struct packet) + carried + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;

	lock(&in->lock);
	uint64_t at = atomic_load_explicit(&in->written, memory_order_relaxed);
	while (at + 2 * size - seen_taken[index] > INBOX_BYTES) seen_taken[index] = in->taken;
	uint64_t left = INBOX_BYTES - at % INBOX_BYTES;
	if (left < size) {
		packet_at(in, at)->size = 0;
		at += left;
	}
	struct packet *p = packet_at(in, at);
	*p = (struct packet){.due = due, .size = size, .length = length, .carried = carried, .to = qp->attr.dest_qp_num,
		.from = qp->base.qp_num, .imm = wr->imm_data, .has_imm = wr->opcode == IBV_WR_SEND_WITH_IMM};
	copy_payload(wr->sg_list, wr->num_sge, p, GATHER);
	atomic_store(&in->written, at + size);
	unlock(&in->lock);
	raise_event(index);
}

// execute starts a request that was posted at a time, and fills in its completion's due, length and opcode.
static int execute(struct qp *qp, struct ibv_send_wr *wr, uint64_t time, struct send_completion *done) {
	struct device *device = device_of(qp->base.context);
	uint64_t latency = settings.latency, from = wr->send_flags & IBV_SEND_FENCE ? later(time, qp->reads_due) : time;
	uint32_t length = 0;
	for (int i = 0; i < wr->num_sge; i++) length += wr->sg_list[i].length;

	switch (wr->opcode) {
	case IBV_WR_SEND:
	case IBV_WR_SEND_WITH_IMM: {
		uint64_t arrival = occupy(&device->out_free, from, length) + latency;
		if (qp->base.state != IBV_QPS_ERR) transmit(qp, wr, length, arrival);
		done->opcode = IBV_WC_SEND, done->due = arrival + latency;
		break;
	}
	case IBV_WR_RDMA_WRITE:
		done->opcode = IBV_WC_RDMA_WRITE, done->due = occupy(&device->out_free, from, length) + 2 * latency;
		break;
	case IBV_WR_RDMA_READ:
		if (qps[qp->attr.dest_qp_num] && length <= settings.copy_limit) // the memory is this process's
			copy_range(wr->sg_list, wr->num_sge, 0, (char *)wr->wr.rdma.remote_addr, length, SCATTER);
		qp->reads_due = occupy(&device->in_free, from + latency, length) + latency;
		done->opcode = IBV_WC_RDMA_READ, done->due = qp->reads_due;
		break;
	case IBV_WR_BIND_MW:
		stats.binds++;
		done->opcode = IBV_WC_BIND_MW, done->due = from, length = 0;
		break;
	case IBV_WR_LOCAL_INV:
		done->opcode = IBV_WC_LOCAL_INV, done->due = from, length = 0;
		break;
	default:
		return EOPNOTSUPP;
	}
	done->length = length;
	stats.link_bytes[device->index] += length;
	return 0;
}

int post_send(struct ibv_qp *base, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
	struct qp *qp = (struct qp *)base;
	struct cq *cq = (struct cq *)base->send_cq;
	uint64_t time = now();
	int error = 0;
	bool signalled = false;
	lock(&cq->lock);
	for (; wr; wr = wr->next) {
		struct send_completion done = {.id = wr->wr_id, .qp = qp};
		bool full = qp->posted - qp->retired >= qp->cap.max_send_wr || cq->added - cq->polled == MAX_PENDING;
		if ((error = full ? ENOMEM : execute(qp, wr, time, &done))) break;
		done.number = ++qp->posted;
		done.due = qp->last_due = later(qp->last_due, done.due); // requests complete in order
		if (qp->signal_all || wr->send_flags & IBV_SEND_SIGNALED) {
			cq->pending[cq->added++ % MAX_PENDING] = done;
			signalled = true;
		}
	}
	unlock(&cq->lock);
	atomic_thread_fence(memory_order_seq_cst); // as a doorbell has, and arming needs
	if (signalled) raise_event(cq->index);
	if (error) *bad = wr;
	return error;
}
