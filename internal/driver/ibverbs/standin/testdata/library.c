// A stand-in for libibverbs, whose devices answer queries, create queue pairs and take posts. Each
// claims every capability, and is named for the provider that it loads from the library's folder.
// The test defines the functions that are never called.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "abi.h"

static struct vb_device devices[] = {
	{.name = "mlx5"}, {.name = "bnxt_re"}, {.name = "irdma"}, {.name = "mana"}, {.name = "efa"}, {.name = "rxe"},
};
enum { DEVICES = sizeof devices / sizeof *devices };

void *ibv_get_device_list(int *count) {
	struct vb_device **list = calloc(DEVICES + 1, sizeof *list);
	for (int i = 0; i < DEVICES; i++) list[i] = &devices[i];
	*count = DEVICES;
	return list;
}

void ibv_free_device_list(void *list) { free(list); }

static int query_device(void *context, void *input, struct vb_device_attr_ex *attr, size_t size) {
	memset((char *)attr + size, 0xff, 56); // as mlx5 does in rdma-core 32
	attr->orig_attr = (struct vb_device_attr){
		.phys_port_cnt = 1, .max_qp_wr = 8, .max_sge = 1, .max_cqe = 8, .device_cap_flags = VB_DEVICE_MEM_WINDOW_TYPE_2B,
	};
	return 0;
}

static int query_port(void *context, uint8_t port, struct vb_port_attr *attr, size_t size) {
	*attr = (struct vb_port_attr){.gid_tbl_len = 4, .pkey_tbl_len = 2, .flags = VB_QPF_GRH_REQUIRED};
	return 0;
}

int ibv_query_pkey(void *context, uint8_t port, int index, uint16_t *key) {
	*key = htobe16(index ? 0x8001 : 0x7fff);
	return 0;
}

// Entry 1 belongs to an interface in another namespace, which fails the whole table. Entry 2 is empty.
ptrdiff_t _ibv_query_gid_table(void) { return -ENODEV; }

int _ibv_query_gid_ex(void *context, uint32_t port, uint32_t index, struct vb_gid_entry *entry) {
	*entry = (struct vb_gid_entry){.gid.raw = {0xfe, 0x80}, .gid_index = index, .port_num = port};
	return index == 1 ? ENODEV : index == 2 ? ENODATA : 0;
}

struct qp {
	struct vb_qp_ex ex;
	struct vb_qp_attr attr;
};

void *ibv_create_qp(void *parent, struct vb_qp_init_attr *init) {
	init->cap.max_inline_data = 96; // a provider may grant more than it is asked for
	return calloc(1, sizeof(struct qp));
}

void *ibv_qp_to_qp_ex(void *qp) { return qp; }

int ibv_modify_qp(struct qp *qp, struct vb_qp_attr *attr) { return qp->attr = *attr, 0; }

int ibv_query_qp(struct qp *qp, struct vb_qp_attr *attr) { return *attr = qp->attr, 0; }

// No inline request is welcome.
static int post_send(void *qp, struct vb_send_wr *wr, struct vb_send_wr **bad) {
	return wr->send_flags & VB_SEND_INLINE || wr->num_sge ? *bad = wr, EFAULT : 0;
}

void *ibv_alloc_pd(void) { return malloc(1); }
void *ibv_create_cq(void) { return calloc(1, sizeof(struct vb_cq)); }
int ibv_dealloc_pd(void *pd) { return free(pd), 0; }
int ibv_destroy_cq(void *cq) { return free(cq), 0; }
int ibv_destroy_qp(void *qp) { return free(qp), 0; }

void *ibv_open_device(struct vb_device *device) {
	Dl_info self;
	char path[4096];
	dladdr(devices, &self);
	int folder = strrchr(self.dli_fname, '/') - self.dli_fname;
	snprintf(path, sizeof path, "%.*s/lib%s-rdmav34.so", folder, self.dli_fname, device->name);
	void *provider = dlopen(path, RTLD_NOW);
	if (!provider) return errno = ENOENT, NULL;
	struct vb_extended_context *c = malloc(sizeof *c);
	*c = (struct vb_extended_context){
		.sz = sizeof *c,
		.query_port = (uintptr_t)query_port,
		.query_device_ex = (uintptr_t)query_device,
		.create_qp_ex = (uintptr_t)ibv_create_qp,
		.context = {
			.abi_compat = ~(uintptr_t)0,
			.async_fd = open("/dev/null", O_RDONLY | O_CLOEXEC),
			.num_comp_vectors = 1,
			.ops = {.alloc_mw = 1, .post_send = (uintptr_t)post_send, .poll_cq = (uintptr_t)dlsym(provider, "stub_poll_cq")},
		},
	};
	return &c->context;
}

int ibv_close_device(struct vb_context *context) {
	close(context->async_fd);
	free((char *)context - offsetof(struct vb_extended_context, context));
	return 0;
}
