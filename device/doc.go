// Package device lists and opens RDMA devices, and reports their ports, addresses, limits and
// async events.
package device
