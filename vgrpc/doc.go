// Package vgrpc runs generated gRPC code on Verbena's rpc, with no HTTP/2 between the two.
//
//	server, err := vgrpc.NewServer(nil)
//	pb.RegisterStoreServer(server, impl)
//	err = server.Serve(ln) // a *channel.Listener
//
//	conn, err := vgrpc.NewClient(ep, "store:7471", nil)
//	client := pb.NewStoreClient(conn)
//
// Metadata, status, deadlines, credentials, interceptors and stats handlers work as they do in grpc-go.
// A server also serves ordinary gRPC clients on the same port, and a client can fall back to ordinary
// gRPC, so the two can be upgraded in either order.
//
// It is a module of its own, so that other users of Verbena do not depend on gRPC.
package vgrpc
