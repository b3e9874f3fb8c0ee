package vgrpc

import (
	"context"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/verbena-rdma/verbena/channel"
)

type connKey struct{}

// Conn returns the connection of the call that a handler's context belongs to: for grants, block lists and
// Alloc. Do not send messages on it or receive them. It returns nil if the caller uses ordinary gRPC.
func Conn(ctx context.Context) *channel.Conn {
	conn, _ := ctx.Value(connKey{}).(*channel.Conn)
	return conn
}

// peerOf describes the other end of a connection in gRPC's terms. TLS proves who that is on every transport,
// but encrypts data only on TCP.
func peerOf(conn *channel.Conn) *peer.Peer {
	p := &peer.Peer{Addr: conn.RemoteAddr(), LocalAddr: conn.LocalAddr()}
	security := credentials.CommonAuthInfo{SecurityLevel: credentials.NoSecurity}
	state := conn.TLS()
	if state == nil {
		p.AuthInfo = insecureInfo{security}
		return p
	}
	if conn.Transport() == channel.TCP {
		security.SecurityLevel = credentials.PrivacyAndIntegrity
	}
	info := credentials.TLSInfo{State: *state, CommonAuthInfo: security}
	if chain := state.PeerCertificates; len(chain) > 0 && len(chain[0].URIs) == 1 {
		if id := chain[0].URIs[0]; id.Scheme == "spiffe" && id.Host != "" && id.Path != "" {
			info.SPIFFEID = id
		}
	}
	p.AuthInfo = info
	return p
}

type insecureInfo struct{ credentials.CommonAuthInfo }

func (insecureInfo) AuthType() string { return "insecure" }
