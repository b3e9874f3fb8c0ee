// Package cm connects RC queue pairs by IP address, through the kernel's RDMA connection manager.
// The peer can be any program that uses librdmacm.
//
// A client calls [Manager.Resolve], and a server [Manager.Listen] and [Listener.Next]. Either way
// the result is a [Conn] that knows its device but is not yet connected, so that memory can be
// registered and receives posted before the peer can send. Then the client calls [Conn.Connect],
// and the server [Conn.Accept] or [Conn.Reject].
//
// It needs librdmacm and an InfiniBand or RoCE device. The soft device and iWARP are not
// supported.
//
// Start the program as the user that it is to run as. After syscall.Setuid or its like, each thread
// has credentials of its own, and the kernel refuses with EACCES all but those that opened the manager.
//
// # Private data
//
// Each step can carry a few bytes to the peer: see [MaxConnectData]. The transport pads them with
// zeros to the limit, so data of varying length must say how long it is. They are neither
// encrypted nor authenticated.
package cm
