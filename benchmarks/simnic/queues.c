// Making and changing queues. They are never freed, since a completion may still point at one.
#include "model.h"

struct qp *qps[MAX_QPS];
struct cq *cqs[MAX_CQS];

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *tag, struct ibv_comp_channel *channel, int vector) {
	int index = world->cqs++;
	if (index >= MAX_CQS) return refuse(ENOMEM);
	struct cq *cq = cqs[index] = calloc(1, sizeof *cq);
	cq->base = (struct ibv_cq){.context = context, .channel = channel, .cq_context = tag, .cqe = entries};
	cq->index = index;
	world->inboxes[index].channel = channel ? channel->refcnt : 0;
	return &cq->base;
}

int ibv_destroy_cq(struct ibv_cq *base) {
	struct cq *cq = (struct cq *)base;
	world->inboxes[cq->index].armed = 0;
	cq->destroyed = true;
	return 0;
}

// The size is a power of two, so that the counters may wrap.
static void init_receive_queue(struct receive_queue *queue, uint32_t least) {
	for (queue->size = 1; queue->size < least;) queue->size *= 2;
	queue->slots = calloc(queue->size, sizeof *queue->slots);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init) {
	if (settings.no_srq) return refuse(EOPNOTSUPP);
	struct srq *srq = calloc(1, sizeof *srq);
	srq->base = (struct ibv_srq){.context = pd->context, .pd = pd, .srq_context = init->srq_context};
	init_receive_queue(&srq->queue, init->attr.max_wr);
	return &srq->base;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask) { return 0; }

int ibv_destroy_srq(struct ibv_srq *srq) { return 0; }

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
	if (init->qp_type != IBV_QPT_RC) return refuse(EOPNOTSUPP);
	int number = ++world->qps;
	if (number >= MAX_QPS) return refuse(ENOMEM);
	struct qp *qp = qps[number] = calloc(1, sizeof *qp);
	qp->base = (struct ibv_qp){.context = pd->context, .pd = pd, .send_cq = init->send_cq, .recv_cq = init->recv_cq,
		.srq = init->srq, .qp_num = number, .qp_type = IBV_QPT_RC, .qp_context = init->qp_context};
	qp->cap = init->cap;
	qp->signal_all = init->sq_sig_all;
	qp->receives = init->srq ? &((struct srq *)init->srq)->queue : &qp->own;
	if (!init->srq) init_receive_queue(&qp->own, init->cap.max_recv_wr);
	world->inbox_of[number] = ((struct cq *)init->recv_cq)->index;
	return &qp->base;
}

// flush_receives completes the receives that a failed queue pair has of its own.
static void flush_receives(struct qp *qp) {
	struct cq *cq = (struct cq *)qp->base.recv_cq;
	struct receive_queue *queue = &qp->own;
	lock(&cq->lock);
	lock(&queue->lock);
	while (queue->used != queue->posted && cq->added - cq->polled < MAX_PENDING) {
		uint64_t id = queue->slots[queue->used++ % queue->size].id;
		cq->pending[cq->added++ % MAX_PENDING] = (struct send_completion){.id = id, .qp = qp, .flushed = true};
	}
	unlock(&queue->lock);
	unlock(&cq->lock);
	raise_event(cq->index);
}

int ibv_modify_qp(struct ibv_qp *base, struct ibv_qp_attr *attr, int mask) {
	struct qp *qp = (struct qp *)base;
	if (mask & IBV_QP_DEST_QPN) qp->attr = *attr;
	if (mask & IBV_QP_STATE) base->state = attr->qp_state;
	if (base->state == IBV_QPS_ERR) flush_receives(qp);
	return 0;
}

int ibv_query_qp(struct ibv_qp *base, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init) {
	struct qp *qp = (struct qp *)base;
	*attr = qp->attr;
	attr->qp_state = attr->cur_qp_state = base->state;
	attr->cap = init->cap = qp->cap;
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
	qps[qp->qp_num] = NULL;
	return 0;
}

const char *ibv_wc_status_str(enum ibv_wc_status status) { return status ? "failed" : "success"; }

// Programs look these up, though the model has neither extended queue pairs nor datagrams.
struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp) { return NULL; }
struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) { return refuse(EOPNOTSUPP); }
int ibv_destroy_ah(struct ibv_ah *ah) { return EOPNOTSUPP; }
int ibv_init_ah_from_wc(struct ibv_context *c, uint8_t port, struct ibv_wc *wc, struct ibv_grh *grh, struct ibv_ah_attr *attr) { return -1; }
int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid) { return EOPNOTSUPP; }
int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid) { return EOPNOTSUPP; }
