// Package device lists and opens RDMA devices, and reports their ports, addresses, limits and
// async events.
//
// A [Device] is the root of the verbs toolkit: packages buffer, cq and qp make their objects on
// one, and closing it closes them all. Besides the host's NICs there is always a soft device,
// [Soft], which needs no library or privilege and reaches the other processes of the same user.
package device
