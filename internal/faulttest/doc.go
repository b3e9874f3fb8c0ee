// Package faulttest holds only tests. They put package channel, through its exported API, under
// the faults that make RDMA runtimes hang, leak or corrupt data.
package faulttest
