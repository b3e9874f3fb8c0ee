// Package hardware holds the rules that RDMA devices impose, each written once for the channel's
// transport and for the verbs layer: how to find the inline limit, what the retry timers mean, how
// to stop a queue pair, how to read async events, and when a memory window may be bound.
package hardware
