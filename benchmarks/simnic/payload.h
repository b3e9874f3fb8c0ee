// Copying between packets and the scatter lists of requests.
#pragma once
#include "model.h"

enum direction { GATHER, SCATTER };

// copy_range copies between flat memory and the range of a scatter list that starts at offset.
static inline void copy_range(const struct ibv_sge *sge, int count, uint64_t offset, char *flat, uint32_t length,
	enum direction direction) {
	for (; count > 0 && length > 0; sge++, count--) {
		if (offset >= sge->length) {
			offset -= sge->length;
			continue;
		}
		uint32_t n = sge->length - offset < length ? sge->length - offset : length;
		char *memory = (char *)sge->addr + offset;
		direction == GATHER ? memcpy(flat, memory, n) : memcpy(memory, flat, n);
		flat += n, length -= n, offset = 0;
	}
}

// copy_payload copies what a packet carries: all of its send, or both ends.
static inline void copy_payload(const struct ibv_sge *sge, int count, struct packet *p, enum direction direction) {
	if (p->carried == p->length) {
		copy_range(sge, count, 0, p->data, p->length, direction);
		return;
	}
	copy_range(sge, count, 0, p->data, HEAD_BYTES, direction);
	copy_range(sge, count, p->length - TAIL_BYTES, p->data + HEAD_BYTES, TAIL_BYTES, direction);
}
