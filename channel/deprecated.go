package channel

import (
	"context"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cq"
)

// Read posts a ReadOp.
//
// Deprecated: Use [Conn.ReadRemote], whose name cannot be taken for io.Reader's.
func (c *Conn) Read(ctx context.Context, local buffer.Buffer, remote Remote) (cq.Future, error) {
	return c.ReadRemote(ctx, local, remote)
}

// Write posts a WriteOp.
//
// Deprecated: Use [Conn.WriteRemote], whose name cannot be taken for io.Writer's.
func (c *Conn) Write(ctx context.Context, local buffer.Buffer, remote Remote) (cq.Future, error) {
	return c.WriteRemote(ctx, local, remote)
}
