package main

import (
	"context"
	"time"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/rpc"
)

// put takes blob. If it is large, the server's device reads it from where it lies.
func put(ctx context.Context, client *rpc.Client, key string, blob buffer.Buffer) error {
	reply, err := client.Call(ctx, "put", rpc.Message{Header: []byte(key), Body: blob})
	if err == nil {
		reply.Body.Release()
	}
	return err
}

// get returns a blob, which the caller releases, and whether it came by a one-sided read.
func get(ctx context.Context, client *rpc.Client, key string) (blob buffer.Buffer, oneSided bool, err error) {
	session, err := client.Session(ctx) // a grant is good on one connection only
	if err != nil {
		return buffer.Buffer{}, false, err
	}
	reply, err := session.Call(ctx, "get", rpc.Message{Header: []byte(key)})
	if err != nil || len(reply.Header) == 0 {
		return reply.Body, false, err
	}
	defer reply.Body.Release()
	defer done(ctx, session, reply.Header)
	blob, err = read(ctx, session.Conn(), reply.Header)
	return blob, true, err
}

func read(ctx context.Context, conn *channel.Conn, token []byte) (buffer.Buffer, error) {
	remote, err := conn.OpenGrant(ctx, token)
	if err != nil {
		return buffer.Buffer{}, err
	}
	blob, err := conn.Alloc(ctx, remote.Len())
	if err != nil {
		return buffer.Buffer{}, err
	}
	future, err := conn.ReadRemote(ctx, blob, remote)
	if err == nil {
		err = finish(ctx, future)
	}
	if err != nil {
		blob.Release()
		return buffer.Buffer{}, err
	}
	return blob, nil
}

func finish(ctx context.Context, future cq.Future) error {
	if err := future.Await(ctx); err != nil {
		future.Discard()
		return err
	}
	_, err := future.Result()
	return err
}

// done gives a grant back, also after ctx has ended.
func done(ctx context.Context, session *rpc.Session, token []byte) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	if reply, err := session.Call(ctx, "done", rpc.Message{Header: token}); err == nil {
		reply.Body.Release()
	}
}
