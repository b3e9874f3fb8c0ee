// The part of the librdmacm ABI that this package uses, in the form that abi.h describes.
#pragma once
#include <sys/socket.h>

#include "abi.h"

enum {
	VB_RDMA_PS_TCP = 0x0106,
	VB_RDMA_OPTION_ID = 0,
	VB_RDMA_OPTION_ID_TOS = 0,
};

struct vb_event_channel { // struct rdma_event_channel
	int fd;
};

struct vb_cm_addr { // struct rdma_addr
	struct sockaddr_storage src_storage;
	struct sockaddr_storage dst_storage;
	struct { struct vb_gid gids[2]; uint16_t pkey; } addr;
};

struct vb_cm_route { // struct rdma_route
	struct vb_cm_addr addr;
	uintptr_t path_rec;
	int num_paths;
};

struct vb_cm_id { // start of struct rdma_cm_id
	uintptr_t verbs;
	uintptr_t channel;
	uintptr_t context;
	uintptr_t qp;
	struct vb_cm_route route;
	int ps;
	uint8_t port_num;
};

struct vb_conn_param { // struct rdma_conn_param
	uintptr_t private_data;
	uint8_t private_data_len;
	uint8_t responder_resources;
	uint8_t initiator_depth;
	uint8_t flow_control;
	uint8_t retry_count;
	uint8_t rnr_retry_count;
	uint8_t srq;
	uint32_t qp_num;
};

struct vb_cm_event { // start of struct rdma_cm_event
	uintptr_t id;
	uintptr_t listen_id;
	int event;
	int status;
	union { struct vb_conn_param conn; struct { uintptr_t data[2]; struct vb_ah_attr ah; uint32_t qp[2]; } ud; } param;
};
