// Package rpc is calls and streams over a channel, with bodies that are not copied.
//
// A [Server] runs handlers on a bounded pool of workers. A [Client] carries many calls at once on
// one connection, and makes a new one when that ends. A call's deadline and cancellation reach its
// handler, an overloaded server makes its callers wait, and no call is ever sent twice.
// A [Stream] carries messages both ways, with credit of its own.
//
// Importing this package starts the two goroutines of ants' default pool. Package rpctest stops
// them for leak checks.
package rpc
