// Completion channels. A channel is a FIFO in the world's folder that carries the numbers of queues.
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "model.h"

static int channel_fds[MAX_CQS]; // by completion queue, opened at its first event

static int open_channel(int number, bool create) {
	char path[PATH_MAX];
	snprintf(path, sizeof path, "%s/channel%d", settings.folder, number);
	if (create) mkfifo(path, 0600);
	return open(path, O_RDWR | O_CLOEXEC);
}

void raise_event(int cq_index) {
	struct inbox *in = &world->inboxes[cq_index];
	if (!in->armed || !atomic_exchange(&in->armed, 0)) return;
	if (!channel_fds[cq_index]) channel_fds[cq_index] = open_channel(in->channel, false);
	if (write(channel_fds[cq_index], &cq_index, sizeof cq_index) < 0) abort();
}

// Nothing runs when a completion falls due, so work that is still on the wire raises its event early.
int arm_cq(struct ibv_cq *base, int solicited_only) {
	struct cq *cq = (struct cq *)base;
	struct inbox *in = &world->inboxes[cq->index];
	atomic_store(&in->armed, 1);
	lock(&cq->lock);
	bool busy = cq->added != cq->polled || in->written != in->taken;
	unlock(&cq->lock);
	if (busy) raise_event(cq->index);
	return 0;
}

// The channel's number is kept in refcnt, which only libibverbs would use.
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
	struct ibv_comp_channel *channel = malloc(sizeof *channel);
	int number = ++world->channels;
	*channel = (struct ibv_comp_channel){.context = context, .fd = open_channel(number, true), .refcnt = number};
	return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
	close(channel->fd);
	free(channel);
	return 0;
}

// The events of a destroyed queue are passed over, since the kernel would have discarded them.
int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context) {
	int index;
	do {
		if (read(channel->fd, &index, sizeof index) < 0) return -1;
	} while (cqs[index]->destroyed);
	*cq = &cqs[index]->base;
	*context = (*cq)->cq_context;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned events) {}
