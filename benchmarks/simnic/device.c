// Devices and their attributes. Each process has cards of its own, with one InfiniBand port each.
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "model.h"

#undef ibv_get_device_list
#undef ibv_query_port

static struct device devices[MAX_DEVICES];

__attribute__((constructor)) static void name_devices(void) {
	for (int i = 0; i < MAX_DEVICES; i++) {
		devices[i] = (struct device){.base = {.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB}, .index = i};
		sprintf(devices[i].base.name, "sim%d", i);
	}
}

// address_of is a device's LID, its GUID and the end of its GID.
static int address_of(struct ibv_context *context) { return 1 + device_of(context)->index; }

struct ibv_device **ibv_get_device_list(int *count) {
	struct ibv_device **list = calloc(MAX_DEVICES + 1, sizeof *list);
	for (uint64_t i = 0; i < settings.devices; i++) list[i] = &devices[i].base;
	if (count) *count = settings.devices;
	return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
	struct ibv_context *context = malloc(sizeof *context);
	*context = (struct ibv_context){
		.device = device, .cmd_fd = -1, .async_fd = eventfd(0, EFD_CLOEXEC), .num_comp_vectors = 2,
		.ops = {.poll_cq = poll_cq, .req_notify_cq = arm_cq, .post_send = post_send, .post_recv = post_recv,
			.post_srq_recv = post_srq_recv, .alloc_mw = alloc_mw, .dealloc_mw = dealloc_mw},
	};
	return context;
}

int ibv_close_device(struct ibv_context *context) {
	close(context->async_fd);
	free(context);
	return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
	*attr = (struct ibv_device_attr){
		.fw_ver = "model", .node_guid = address_of(context), .vendor_id = 0xfffffe, .phys_port_cnt = 1, .max_pkeys = 1,
		.max_mr_size = ~0ull, .page_size_cap = PAGE_BYTES, .max_mr = 1 << 24, .max_mw = 1 << 24, .max_pd = 1 << 20,
		.max_qp = MAX_QPS, .max_qp_wr = 32768, .max_sge = MAX_SGE, .max_sge_rd = MAX_SGE,
		.max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .max_cq = MAX_CQS, .max_cqe = MAX_PENDING,
		.max_srq = settings.no_srq ? 0 : 1024, .max_srq_wr = 32767, .max_srq_sge = MAX_SGE,
		.device_cap_flags = settings.no_windows ? 0 : IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
	};
	return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr) {
	enum { WIDTH_4X = 2, EDR = 32, HDR = 64, NDR = 128, LINK_UP = 5 };
	struct ibv_port_attr all = {
		.state = IBV_PORT_ACTIVE, .phys_state = LINK_UP, .link_layer = IBV_LINK_LAYER_INFINIBAND, .lid = address_of(context),
		.max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_4096, .max_msg_sz = 1 << 30, .gid_tbl_len = 1, .pkey_tbl_len = 1,
		.active_width = WIDTH_4X, .active_speed = settings.gbps >= 400 ? NDR : settings.gbps >= 200 ? HDR : EDR,
	};
	memcpy(attr, &all, offsetof(struct ibv_port_attr, flags)); // the older struct ends there
	return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
	*gid = (union ibv_gid){.raw = {0xfe, 0x80, [15] = address_of(context)}};
	return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
	uint32_t flags, size_t size) {
	*entry = (struct ibv_gid_entry){.port_num = 1, .gid_type = IBV_GID_TYPE_IB};
	return ibv_query_gid(context, 1, 0, &entry->gid);
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *table, size_t room, uint32_t flags, size_t size) {
	_ibv_query_gid_ex(context, 1, 0, table, 0, size);
	return 1;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey) {
	*pkey = 0xffff;
	return 0;
}

// No event ever comes: the read blocks, or fails if the caller made the descriptor non-blocking.
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
	uint64_t never;
	return read(context->async_fd, &never, sizeof never) < 0 ? -1 : 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {}
