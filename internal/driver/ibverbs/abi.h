// The part of the libibverbs ABI that this package uses. A pointer is declared as uintptr_t, which
// keeps cgo's pointer checks and Go's write barriers off the data path.
//
// A test reads this file and checks it against the installed headers, so keep to its form: one
// field or constant to a line, and after each struct's brace the type that it mirrors. "start of"
// marks a struct that the library allocates, or sizes by an argument, and whose end is left out.
// A field that starts with an underscore is filler. VB_X mirrors IBV_X, and VB_RDMA_X RDMA_X.
#pragma once
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

enum {
	VB_TRANSPORT_IWARP = 1,
	VB_DEVICE_MEM_WINDOW_TYPE_2A = 1 << 23,
	VB_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,
	VB_ATOMIC_NONE = 0,
	VB_LINK_LAYER_ETHERNET = 2,
	VB_QPF_GRH_REQUIRED = 1 << 0,
	VB_MTU_256 = 1,
	VB_MTU_4096 = 5,
	VB_MW_TYPE_2 = 2,
	VB_SRQ_LIMIT = 1 << 1,
	VB_QP_INIT_ATTR_PD = 1 << 0,
	VB_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,
	VB_QP_EX_WITH_FLUSH = 1 << 11,
	VB_QP_EX_WITH_ATOMIC_WRITE = 1 << 12,
	VB_FLUSH_GLOBAL = 1 << 0,
	VB_FLUSH_PERSISTENT = 1 << 1,
	VB_FLUSH_RANGE = 0,
	VB_SEND_INLINE = 1 << 3,
	VB_WR_RDMA_WRITE = 0,
	VB_WR_RDMA_WRITE_WITH_IMM = 1,
	VB_WR_SEND = 2,
	VB_WR_SEND_WITH_IMM = 3,
	VB_WR_RDMA_READ = 4,
	VB_WR_ATOMIC_CMP_AND_SWP = 5,
	VB_WR_ATOMIC_FETCH_AND_ADD = 6,
	VB_WR_LOCAL_INV = 7,
	VB_WR_BIND_MW = 8,
	VB_WR_SEND_WITH_INV = 9,
	VB_WR_FLUSH = 14,
	VB_WR_ATOMIC_WRITE = 15,
	VB_QPT_UD = 4,
	VB_WC_GRH = 1 << 0,
	VB_WC_WITH_IMM = 1 << 1,
	VB_WC_WITH_INV = 1 << 3,
};

struct vb_device { // start of struct ibv_device
	uintptr_t _ops[2];
	int node_type;
	int transport_type;
	char name[64];
};

struct vb_context_ops { // struct ibv_context_ops
	uintptr_t _a[7];
	uintptr_t alloc_mw;
	uintptr_t bind_mw;
	uintptr_t dealloc_mw;
	uintptr_t _b;
	uintptr_t poll_cq;
	uintptr_t req_notify_cq;
	uintptr_t _c[7];
	uintptr_t post_srq_recv;
	uintptr_t _d[4];
	uintptr_t post_send;
	uintptr_t post_recv;
	uintptr_t _e[5];
};

struct vb_context { // struct ibv_context
	uintptr_t device;
	struct vb_context_ops ops;
	int cmd_fd;
	int async_fd;
	int num_comp_vectors;
	pthread_mutex_t mutex;
	uintptr_t abi_compat;
};

// The extended operations lie before the context, and new ones are added at the front.
struct vb_extended_context { // end of struct verbs_context
	uintptr_t query_port;
	uintptr_t _a[26];
	uintptr_t query_device_ex;
	uintptr_t _b[5];
	uintptr_t create_qp_ex;
	uintptr_t _c[4];
	uint64_t _d;
	size_t sz;
	struct vb_context context;
};

struct vb_device_attr { // struct ibv_device_attr
	char fw_ver[64];
	uint64_t node_guid;
	uint64_t sys_image_guid;
	uint64_t max_mr_size;
	uint64_t page_size_cap;
	uint32_t vendor_id;
	uint32_t vendor_part_id;
	uint32_t hw_ver;
	int max_qp;
	int max_qp_wr;
	unsigned device_cap_flags;
	int max_sge;
	int max_sge_rd;
	int max_cq;
	int max_cqe;
	int max_mr;
	int max_pd;
	int max_qp_rd_atom;
	int _a[2];
	int max_qp_init_rd_atom;
	int _b;
	int atomic_cap;
	int _c[5];
	int max_mcast_grp;
	int _d[5];
	int max_srq;
	int max_srq_wr;
	int max_srq_sge;
	uint16_t max_pkeys;
	uint8_t local_ca_ack_delay;
	uint8_t phys_port_cnt;
};

struct vb_device_attr_ex { // start of struct ibv_device_attr_ex
	struct vb_device_attr orig_attr;
	uint32_t comp_mask;
	struct { uint64_t general; uint32_t transports[3]; } odp_caps;
	uint64_t completion_timestamp_mask;
	uint64_t hca_core_clock;
	uint64_t device_cap_flags_ex;
};

// The exported ibv_query_port stops after flags. The extended operation zeroes what it does not know.
struct vb_port_attr { // start of struct ibv_port_attr
	int state;
	int max_mtu;
	int active_mtu;
	int gid_tbl_len;
	uint32_t port_cap_flags;
	uint32_t max_msg_sz;
	uint32_t _a[2];
	uint16_t pkey_tbl_len;
	uint16_t lid;
	uint8_t _b[7];
	uint8_t active_width;
	uint8_t active_speed;
	uint8_t phys_state;
	uint8_t link_layer;
	uint8_t flags;
	uint16_t port_cap_flags2;
	uint32_t active_speed_ex;
};

struct vb_gid { // union ibv_gid
	_Alignas(__alignof__(struct { uint64_t a; })) uint8_t raw[16];
};

struct vb_gid_entry { // struct ibv_gid_entry
	struct vb_gid gid;
	uint32_t gid_index;
	uint32_t port_num;
	uint32_t gid_type;
	uint32_t ndev_ifindex;
};

struct vb_async_event { // struct ibv_async_event
	union { uintptr_t object; int port; } element;
	int event_type;
};

struct vb_comp_channel { // start of struct ibv_comp_channel
	uintptr_t context;
	int fd;
};

struct vb_cq { // start of struct ibv_cq
	uintptr_t context;
	uintptr_t channel;
	uintptr_t cq_context;
	uint32_t handle;
	int cqe;
};

struct vb_wc { // struct ibv_wc
	uint64_t wr_id;
	int status;
	int opcode;
	uint32_t vendor_err;
	uint32_t byte_len;
	uint32_t imm_data;
	uint32_t qp_num;
	uint32_t src_qp;
	unsigned wc_flags;
	uint16_t pkey_index;
	uint16_t slid;
	uint8_t sl;
	uint8_t dlid_path_bits;
};

struct vb_mr { // struct ibv_mr
	uintptr_t context;
	uintptr_t pd;
	uintptr_t addr;
	size_t length;
	uint32_t handle;
	uint32_t lkey;
	uint32_t rkey;
};

struct vb_mw { // start of struct ibv_mw
	uintptr_t context;
	uintptr_t pd;
	uint32_t rkey;
};

struct vb_global_route { // struct ibv_global_route
	struct vb_gid dgid;
	uint32_t flow_label;
	uint8_t sgid_index;
	uint8_t hop_limit;
	uint8_t traffic_class;
};

struct vb_ah_attr { // struct ibv_ah_attr
	struct vb_global_route grh;
	uint16_t dlid;
	uint8_t sl;
	uint8_t src_path_bits;
	uint8_t static_rate;
	uint8_t is_global;
	uint8_t port_num;
};

struct vb_srq { // start of struct ibv_srq
	uintptr_t context;
	uintptr_t srq_context;
};

struct vb_srq_attr { // struct ibv_srq_attr
	uint32_t max_wr;
	uint32_t max_sge;
	uint32_t srq_limit;
};

struct vb_srq_init_attr { // struct ibv_srq_init_attr
	uintptr_t srq_context;
	struct vb_srq_attr attr;
};

struct vb_qp_cap { // struct ibv_qp_cap
	uint32_t max_send_wr;
	uint32_t max_recv_wr;
	uint32_t max_send_sge;
	uint32_t max_recv_sge;
	uint32_t max_inline_data;
};

// It begins as struct ibv_qp_init_attr does, and stands in for that too.
struct vb_qp_init_attr { // struct ibv_qp_init_attr_ex
	uintptr_t qp_context;
	uintptr_t send_cq;
	uintptr_t recv_cq;
	uintptr_t srq;
	struct vb_qp_cap cap;
	int qp_type;
	int sq_sig_all;
	uint32_t comp_mask;
	uintptr_t pd;
	uintptr_t xrcd;
	uint32_t create_flags;
	uint16_t max_tso_header;
	uintptr_t rwq_ind_tbl;
	struct { uint8_t a[2]; uintptr_t key; uint64_t mask; } rx_hash_conf;
	uint32_t source_qpn;
	uint64_t send_ops_flags;
};

struct vb_qp_attr { // struct ibv_qp_attr
	int qp_state;
	int cur_qp_state;
	int path_mtu;
	int path_mig_state;
	uint32_t qkey;
	uint32_t rq_psn;
	uint32_t sq_psn;
	uint32_t dest_qp_num;
	unsigned qp_access_flags;
	struct vb_qp_cap cap;
	struct vb_ah_attr ah_attr;
	struct vb_ah_attr alt_ah_attr;
	uint16_t pkey_index;
	uint8_t _a[4];
	uint8_t max_rd_atomic;
	uint8_t max_dest_rd_atomic;
	uint8_t min_rnr_timer;
	uint8_t port_num;
	uint8_t timeout;
	uint8_t retry_cnt;
	uint8_t rnr_retry;
	uint8_t _b[2];
	uint32_t rate_limit;
};

struct vb_qp { // struct ibv_qp
	uintptr_t context;
	uintptr_t _a[5];
	uint32_t handle;
	uint32_t qp_num;
	int state;
	int qp_type;
	pthread_mutex_t mutex;
	pthread_cond_t cond;
	uint32_t events_completed;
};

struct vb_qp_ex { // start of struct ibv_qp_ex
	struct vb_qp qp_base;
	uint64_t comp_mask;
	uint64_t wr_id;
	unsigned wr_flags;
	uintptr_t wr_atomic_cmp_swp;
	uintptr_t wr_atomic_fetch_add;
	uintptr_t wr_bind_mw;
	uintptr_t wr_local_inv;
	uintptr_t wr_rdma_read;
	uintptr_t wr_rdma_write;
	uintptr_t wr_rdma_write_imm;
	uintptr_t wr_send;
	uintptr_t wr_send_imm;
	uintptr_t wr_send_inv;
	uintptr_t wr_send_tso;
	uintptr_t wr_set_ud_addr;
	uintptr_t wr_set_xrc_srqn;
	uintptr_t wr_set_inline_data;
	uintptr_t wr_set_inline_data_list;
	uintptr_t wr_set_sge;
	uintptr_t wr_set_sge_list;
	uintptr_t wr_start;
	uintptr_t wr_complete;
	uintptr_t wr_abort;
	uintptr_t wr_atomic_write;
	uintptr_t wr_flush;
};

struct vb_sge { // struct ibv_sge
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct vb_recv_wr { // struct ibv_recv_wr
	uint64_t wr_id;
	uintptr_t next;
	uintptr_t sg_list;
	int num_sge;
};

struct vb_wr_rdma { // MEMBER(struct ibv_send_wr, wr.rdma)
	uint64_t remote_addr;
	uint32_t rkey;
};

struct vb_wr_atomic { // MEMBER(struct ibv_send_wr, wr.atomic)
	uint64_t remote_addr;
	uint64_t compare_add;
	uint64_t swap;
	uint32_t rkey;
};

struct vb_wr_ud { // MEMBER(struct ibv_send_wr, wr.ud)
	uintptr_t ah;
	uint32_t remote_qpn;
	uint32_t remote_qkey;
};

struct vb_bind_info { // struct ibv_mw_bind_info
	uintptr_t mr;
	uint64_t addr;
	uint64_t length;
	unsigned mw_access_flags;
};

struct vb_wr_bind { // MEMBER(struct ibv_send_wr, bind_mw)
	uintptr_t mw;
	uint32_t rkey;
	struct vb_bind_info bind_info;
};

struct vb_send_wr { // struct ibv_send_wr
	uint64_t wr_id;
	uintptr_t next;
	uintptr_t sg_list;
	int num_sge;
	int opcode;
	unsigned send_flags;
	uint32_t imm_data;
	union { struct vb_wr_rdma rdma; struct vb_wr_atomic atomic; struct vb_wr_ud ud; } wr;
	uint32_t qp_type;
	struct vb_wr_bind bind_mw;
};
