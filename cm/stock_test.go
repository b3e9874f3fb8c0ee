package cm_test

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/cm"
)

// stockMessage is what rdma_client and rdma_server each send once.
var stockMessage = make([]byte, 16)

// stock starts one of rdma-core's programs, and returns a function that checks how it ended.
func (r *rig) stock(name string, addr netip.AddrPort) (finished func()) {
	var output bytes.Buffer
	cmd := exec.CommandContext(r.ctx, name, "-s", addr.Addr().String(), "-p", fmt.Sprint(addr.Port()))
	cmd.Stdout, cmd.Stderr = &output, &output
	r.NoError(cmd.Start())
	return func() {
		r.NoError(cmd.Wait(), &output)
		r.Contains(output.String(), name+": end 0")
	}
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
		var client end
		var err error = syscall.ECONNREFUSED
		for ; errors.Is(err, syscall.ECONNREFUSED); time.Sleep(20 * time.Millisecond) { // it gives no sign of listening
			client = r.resolve(addr)
			err = client.Connect(r.ctx, nil)
		}
		r.NoError(err)
		arrived, noMore := client.expectOneMessage() // in time, since the server only answers
		if err := client.send(stockMessage); err != nil {
			r.ErrorIs(client.Err(), cm.ErrDisconnected, err)
		}
		arrived()
		noMore()
		finished()
	})
}
