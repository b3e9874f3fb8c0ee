//go:build unix

package cm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/cq"
)

// stockMessage is what rdma_client and rdma_server each send once.
var stockMessage = make([]byte, 16)

func (r *rig) stockCommand(name string, addr netip.AddrPort) *exec.Cmd {
	return exec.CommandContext(r.ctx, name, "-s", addr.Addr().String(), "-p", fmt.Sprint(addr.Port()))
}

// stock starts one of rdma-core's programs, and returns a function that checks how it ended.
func (r *rig) stock(name string, addr netip.AddrPort) (finished func()) {
	var output bytes.Buffer
	cmd := r.stockCommand(name, addr)
	cmd.Stdout, cmd.Stderr = &output, &output
	r.NoError(cmd.Start())
	return func() {
		r.NoError(cmd.Wait(), &output)
		r.Contains(output.String(), name+": end 0")
	}
}

// connectOnceListening tries until it is not refused, since rdma_server gives no sign of listening.
func (r *rig) connectOnceListening(addr netip.AddrPort) (client end) {
	var err error = syscall.ECONNREFUSED
	for ; errors.Is(err, syscall.ECONNREFUSED); time.Sleep(20 * time.Millisecond) {
		client = r.resolve(addr)
		err = client.Connect(r.ctx, nil)
	}
	r.NoError(err)
	return client
}

// expectOneMessage posts two receives. The stock programs check nothing, so its functions check
// that the first gets the stock message and that the second gets none.
func (e end) expectOneMessage() (arrived, noMore func()) {
	memory := bytes.Repeat([]byte{0xff}, 32)
	first, second := e.recv(memory), e.recv(make([]byte, 32))
	return func() {
			c, err := first()
			e.rig.NoError(err)
			e.rig.Equal(stockMessage, memory[:c.Length])
		}, func() {
			_, err := second()
			e.rig.Error(err)
			e.ends(cm.ErrDisconnected)
		}
}

func TestServesTheStockClient(t *testing.T) {
	eachVersion(t, func(r *rig, version int) {
		l := r.listen(version)
		finished := r.stock("rdma_client", l.Addr())
		server := r.withQP(l.Next(r.ctx))
		arrived, noMore := server.expectOneMessage()
		r.NoError(server.Accept(r.ctx, nil))
		arrived()
		// The client disconnects on getting this, which may overtake the acknowledgement.
		r.NoError(server.Err(), "the client left without its answer")
		if err := server.send(stockMessage); err != nil {
			r.ErrorIs(server.Err(), cm.ErrDisconnected, err)
		}
		noMore()
		finished()
	})
}

func TestTalksToTheStockServer(t *testing.T) {
	eachVersion(t, func(r *rig, version int) {
		addr := r.freePort(version)
		finished := r.stock("rdma_server", addr)
		client := r.connectOnceListening(addr)
		arrived, noMore := client.expectOneMessage() // in time, since the server only answers
		if err := client.send(stockMessage); err != nil {
			r.ErrorIs(client.Err(), cm.ErrDisconnected, err)
		}
		arrived()
		noMore()
		finished()
	})
}

func TestAFrozenPeerHoldsNoCallPastItsContext(t *testing.T) {
	r := newRig(t, nil)
	addr := r.freePort(4)
	server := r.stockCommand("rdma_server", addr)
	r.NoError(server.Start())
	client := r.connectOnceListening(addr)
	r.NoError(server.Process.Signal(syscall.SIGSTOP))

	// The kernel gives up too, but much later and with another error.
	briefly := func(call func(context.Context) error) error {
		ctx, cancel := context.WithTimeout(r.ctx, 200*time.Millisecond)
		defer cancel()
		return call(ctx)
	}
	late := r.resolve(addr)
	r.ErrorIs(briefly(func(ctx context.Context) error { return late.Connect(ctx, nil) }), context.DeadlineExceeded)
	late.ends(context.DeadlineExceeded)

	flushed := client.recv(make([]byte, 8))
	r.ErrorIs(briefly(client.Disconnect), context.DeadlineExceeded)
	_, err := flushed()
	r.ErrorContains(err, cq.Flushed.String())
	r.NoError(client.Err(), "the disconnect goes on")

	r.NoError(server.Process.Kill()) // its kernel answers for it
	r.ErrorContains(server.Wait(), "killed")
	client.ends(cm.ErrDisconnected)
	r.NoError(client.Disconnect(r.ctx))
}
