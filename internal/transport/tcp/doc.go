// Package tcp is the transport that uses the handshake's own socket. A [Stream] is that socket with
// nothing added. A [Link] carries packets on it, for messages, and for the streams that cannot be bare.
//
//	shard.go   the epoll set of one reactor's sockets, which is polled as a completion queue is
//	reader.go  from a socket to the parser, with large payloads read into their place
//	writer.go  from an outbox to its socket, with large payloads written from their place
//	stream.go  the bare stream; watchdog_linux.go gives it Config.PeerTimeout
package tcp
