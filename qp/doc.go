// Package qp has queue pairs, whose operations return futures.
//
// Create a [QP] on a device, swap [Address] values with the peer by any means, and connect:
//
//	q, err := qp.New(dev, nil)
//	err = q.Connect(peer)
//	f, err := q.Read(local, remote.Slice(0, 4096)) // returns at once
//	c, err := f.Wait(ctx)
//
// # Ownership
//
// A post leaves the buffer's handle with the caller, and the request holds the memory by itself.
// So the handle can be released at once, and memory is never reused while the device can reach it,
// whatever becomes of the wait. Do not touch the bytes until the future has resolved.
//
// # Errors
//
// A post never blocks. What can be known beforehand is refused with an error, which leaves the
// queue pair usable: an operation that it or the device lacks, a size or range beyond a limit, a
// missing right, a full queue ([ErrFull]).
//
// A request that the device fails stops the queue pair. Its future has a *cq.Error. The other
// requests are flushed and later posts refused, each with an error that wraps that first one.
package qp
