// Package ibverbs drives real devices through libibverbs and librdmacm, which it loads with dlopen
// on first use. So building needs no RDMA headers, and a program starts without the libraries. It
// needs rdma-core 32 or later.
//
// A data-path method crosses into C once and allocates nothing. Providers guard their queues with
// spinlocks, but none is held from one crossing to the next, and package driver has the caller
// serialise each queue. So a goroutine that is preempted makes nobody spin.
package ibverbs

// A Driver implements driver.Driver. The zero value uses the system's libibverbs.
type Driver struct {
	// Library is a soname or path to load in place of libibverbs.so.1.
	Library string
}
