package main

import (
	"context"
	"sync"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

// The protocol has three methods:
//
//	put   The header is the key, and the body is the blob.
//	get   The header is the key. The reply's body is the blob, unless that is large: then the reply's
//	      header is the token of a grant, and the client reads what it wants by itself.
//	done  The header is such a token, which the client has finished with.
const largeBlob = 1 << 20

var errNotFound = &rpc.Error{Code: 1, Message: "no such key"}

// A store keeps each blob in the buffer that it arrived in.
type store struct {
	mu     sync.Mutex
	blobs  map[string]buffer.Buffer
	grants map[*channel.Conn]map[string]*channel.Grant // by token
}

func newStore(server *rpc.Server) *store {
	s := &store{blobs: map[string]buffer.Buffer{}, grants: map[*channel.Conn]map[string]*channel.Grant{}}
	server.Handle("put", s.put)
	server.Handle("get", s.get)
	server.Handle("done", s.done)
	return s
}

func (s *store) put(_ context.Context, r *rpc.Request) (rpc.Message, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if old, ok := s.blobs[string(r.Header)]; ok {
		old.Release() // a reply or a grant that is under way keeps its memory
	}
	s.blobs[string(r.Header)] = r.Body.Retain()
	return rpc.Message{}, nil
}

func (s *store) get(ctx context.Context, r *rpc.Request) (rpc.Message, error) {
	blob, ok := s.lookUp(string(r.Header))
	if !ok {
		return rpc.Message{}, errNotFound
	}
	if blob.Len() < largeBlob {
		return rpc.Message{Body: blob}, nil
	}
	grant, err := r.Conn.Grant(ctx, blob, channel.AllowRead)
	if err != nil {
		// The device has no windows, or the blob cannot be pinned. A body works everywhere.
		return rpc.Message{Body: blob}, nil
	}
	blob.Release()
	s.remember(r.Conn, grant)
	return rpc.Message{Header: grant.Token()}, nil
}

func (s *store) lookUp(key string) (buffer.Buffer, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	blob, ok := s.blobs[key]
	if ok {
		blob = blob.Retain()
	}
	return blob, ok
}

// remember keeps a grant for done. One that the client forgets ends with its connection.
func (s *store) remember(conn *channel.Conn, grant *channel.Grant) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.grants[conn] == nil {
		s.grants[conn] = map[string]*channel.Grant{}
		go func() {
			<-conn.Done()
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.grants, conn)
		}()
	}
	s.grants[conn][string(grant.Token())] = grant
}

func (s *store) done(_ context.Context, r *rpc.Request) (rpc.Message, error) {
	s.mu.Lock()
	grant := s.grants[r.Conn][string(r.Header)]
	delete(s.grants[r.Conn], string(r.Header))
	s.mu.Unlock()
	if grant == nil {
		return rpc.Message{}, nil
	}
	return rpc.Message{}, grant.Revoke()
}

// close is for after the server's Shutdown.
func (s *store) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, blob := range s.blobs {
		blob.Release()
	}
	clear(s.blobs)
}
