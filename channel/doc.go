// Package channel carries messages and byte streams between processes, over RDMA where both ends
// have it, over shared memory on one host, and over TCP otherwise.
//
// An [Endpoint] owns the reactors, devices and memory, and makes connections. A [Conn] carries
// whole messages, in order, in buffers that the device reads and writes directly:
//
//	b, err := c.Alloc(ctx, n)
//	fill(b.Bytes())
//	err = c.Send(ctx, b) // takes b, whatever it returns
//
//	m, err := c.Recv(ctx)
//	use(m.Bytes())
//	m.Release() // or c.Send(ctx, m)
//
// Whoever holds a buffer sends it or releases it, once. [Endpoint.ListenStream] and
// [Endpoint.DialContext] give a [net.Listener] and a [net.Conn] instead, at the cost of one copy
// each way.
//
// [Conn.Grant] opens memory to the peer, which can then move many scattered ranges with one call of
// [Conn.ReadBlocks] or [Conn.WriteBlocks]. On hosts with several NICs, bulk data spreads over them all, and a
// connection outlives the loss of any one.
//
// Every method is safe from many goroutines. A call whose context ends returns the context's
// error, and a clean end of messages is a bare [io.EOF]. Other errors of a connection are a
// [*net.OpError], and match [net.ErrClosed] after Close, syscall.EPIPE once sending is over,
// syscall.ECONNRESET if the peer vanished or aborted, syscall.ETIMEDOUT if it fell silent, or one of this
// package's errors. errors.As finds a *cq.Error, *device.EventError or *device.MemlockError.
package channel
