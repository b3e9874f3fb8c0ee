package cm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/cm"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/hardware"
	"github.com/verbena-rdma/verbena/qp"
	"github.com/verbena-rdma/verbena/reactor"
)

func eachVersion(t *testing.T, test func(r *rig, version int)) {
	for _, version := range []int{4, 6} {
		t.Run(fmt.Sprint("IPv", version), func(t *testing.T) { test(newRig(t, nil), version) })
	}
}

func TestOpenWorksOrNamesWhatIsMissing(t *testing.T) {
	_, err := cm.Open(&cm.Config{Backlog: -1})
	require.ErrorContains(t, err, "Backlog is -1")
	m, err := cm.Open(nil)
	if err == nil {
		require.NotEmpty(t, must(device.List()))
		require.NoError(t, m.Close())
		return
	}
	require.True(t, errors.Is(err, device.ErrNoDevice) || errors.Is(err, device.ErrNoLibrary) ||
		errors.Is(err, errors.ErrUnsupported), "%v", err)
}

func TestExchangeOfPrivateDataAndMessages(t *testing.T) {
	eachVersion(t, func(r *rig, version int) {
		l := r.listen(version)
		question, answer := bytes.Repeat([]byte{'q'}, cm.MaxConnectData), bytes.Repeat([]byte{'a'}, cm.MaxAcceptData)
		// With no retries, a message that beat its receive would fail.
		config := &qp.Config{NoRNRRetry: true}
		client := end{Conn: must(r.Resolve(r.ctx, l.Addr().String())), rig: r}
		client.q = must(client.NewQP(config))
		atClient, atServer := make([]byte, 6), make([]byte, 6)
		clientGot := client.recv(atClient)
		result := start(func() error { return errors.Join(client.Connect(r.ctx, question), client.send([]byte("client"))) })

		server := end{Conn: must(l.Next(r.ctx)), rig: r}
		r.Equal(question, server.PrivateData())
		server.q = must(server.NewQP(config))
		serverGot := server.recv(atServer)
		r.NoError(server.Accept(r.ctx, answer))
		r.NoError(server.send([]byte("server")))
		r.NoError(<-result)

		must(clientGot())
		must(serverGot())
		r.Equal("server client", string(atClient)+" "+string(atServer))
		r.Equal(answer, client.PrivateData())
		r.Equal(l.Addr(), client.RemoteAddr())
		r.Equal(l.Addr(), server.LocalAddr())
		r.Equal(client.LocalAddr(), server.RemoteAddr())
		r.NoError(errors.Join(client.Err(), server.Err()))
	})
}

func TestAnEmptyHostListensOnBothVersions(t *testing.T) {
	r := newRig(t, nil)
	l := must(r.Listen(r.ctx, ":0"))
	for _, version := range []int{4, 6} {
		addr := netip.AddrPortFrom(r.ip(version), l.Addr().Port())
		client := r.resolve(addr)
		result := start(func() error { return client.Connect(r.ctx, []byte("hi")) })
		server := r.withQP(l.Next(r.ctx))
		r.Equal(append([]byte("hi"), make([]byte, cm.MaxConnectData-2)...), server.PrivateData())
		r.NoError(errors.Join(server.Accept(r.ctx, nil), <-result))
		r.Equal(addr, server.LocalAddr())
		client.delivers(server)
	}
	_, err := r.Listen(r.ctx, fmt.Sprint(":", l.Addr().Port()))
	r.ErrorIs(err, syscall.EADDRINUSE)
}

func TestSettingsReachTheQueuePair(t *testing.T) {
	shared := must(reactor.New())
	t.Cleanup(func() { require.NoError(t, shared.Close()) })
	source := newRig(t, nil).ip(4)
	r := newRig(t, &cm.Config{Reactor: shared, TrafficClass: 96, Source: source})
	l := r.listen(4)
	client := end{Conn: must(r.Resolve(r.ctx, l.Addr().String())), rig: r}
	srq := must(qp.NewSRQ(client.Device(), nil))
	client.q = must(client.NewQP(&qp.Config{AckTimeout: 60 * time.Millisecond, SRQ: srq}))
	result := start(func() error { return client.Connect(r.ctx, nil) })
	server := r.withQP(l.Next(r.ctx))
	r.NoError(errors.Join(server.Accept(r.ctx, nil), <-result))
	attr := must(client.q.Query())
	r.EqualValues(14, attr.Timeout)
	r.EqualValues(96, attr.Path.TrafficClass)
	r.EqualValues(hardware.RNRTimer, attr.MinRNRTimer)
	r.Equal(source, client.LocalAddr().Addr())
	r.Positive(shared.Wakeups())
	client.delivers(server)
}

func TestRejectCarriesItsReason(t *testing.T) {
	eachVersion(t, func(r *rig, version int) {
		refusal := func(err error) *cm.RejectError {
			r.ErrorIs(err, syscall.ECONNREFUSED)
			rejected, ok := errors.AsType[*cm.RejectError](err)
			r.True(ok)
			return rejected
		}
		l, reason := r.listen(version), bytes.Repeat([]byte{'r'}, cm.MaxRejectData)
		client, server, result := r.request(r.ctx, l, nil)
		flushed := client.recv(make([]byte, 8))
		r.NoError(server.Reject(reason))
		r.Equal(&cm.RejectError{Reason: cm.ReasonRefused, PrivateData: reason}, refusal(<-result))
		_, err := flushed()
		r.Error(err)
		client.ends(syscall.ECONNREFUSED)
		server.ends(net.ErrClosed)

		_, server, result = r.request(r.ctx, l, nil)
		r.NoError(server.Close())
		r.Equal(cm.ReasonRefused, refusal(<-result).Reason)

		r.Equal(cm.ReasonNoListener, refusal(r.resolve(r.freePort(version)).Connect(r.ctx, nil)).Reason)
	})
}

func TestAMistakeIsNamedAndLeavesTheConnectionUsable(t *testing.T) {
	r := newRig(t, nil)
	l := r.listen(4)
	tooMuch := func(err error, limit int) {
		r.ErrorIs(err, syscall.EMSGSIZE)
		r.ErrorContains(err, fmt.Sprint("limit of ", limit))
	}
	c := must(r.Resolve(r.ctx, l.Addr().String()))
	r.ErrorContains(c.Connect(r.ctx, nil), "call NewQP first")
	for text, config := range map[string]qp.Config{"not RC": {Type: qp.UD}, "MTU": {MTU: 1024}, "SendDepth": {SendDepth: -1}} {
		_, err := c.NewQP(&config)
		r.ErrorContains(err, text)
	}
	client := r.withQP(c, nil)
	_, err := client.NewQP(nil)
	r.ErrorContains(err, "has one already")
	tooMuch(client.Connect(r.ctx, make([]byte, cm.MaxConnectData+1)), cm.MaxConnectData)
	for _, err := range []error{client.Accept(r.ctx, nil), client.Reject(nil), client.Disconnect(r.ctx)} {
		r.ErrorContains(err, "waits for Connect")
	}

	result := start(func() error { return client.Connect(r.ctx, nil) })
	server := r.withQP(l.Next(r.ctx))
	r.ErrorContains(client.Connect(r.ctx, nil), "is being made")
	r.ErrorContains(server.Connect(r.ctx, nil), "waits for Accept")
	tooMuch(server.Accept(r.ctx, make([]byte, cm.MaxAcceptData+1)), cm.MaxAcceptData)
	tooMuch(server.Reject(make([]byte, cm.MaxRejectData+1)), cm.MaxRejectData)
	r.NoError(errors.Join(server.Accept(r.ctx, nil), <-result))
	r.ErrorContains(server.Reject(nil), "already made")
	client.delivers(server)
}

func TestABadAddressIsNamed(t *testing.T) {
	r := newRig(t, nil)
	for address, text := range map[string]string{
		"127.0.0.1": "missing port", ":7471": "missing host", "127.0.0.1:70000": "invalid port",
		"[fe80::1%absent0]:7471": "zone absent0",
	} {
		_, err := r.Resolve(r.ctx, address)
		r.ErrorContains(err, text)
	}
	_, err := r.Listen(r.ctx, r.listen(4).Addr().String())
	r.ErrorIs(err, syscall.EADDRINUSE)
	_, err = r.Device(device.Soft)
	r.ErrorIs(err, device.ErrNoDevice)
}

func TestADeviceThatHasEndedIsOpenedAgain(t *testing.T) {
	r := newRig(t, nil)
	l := r.listen(4)
	old, _ := r.connect(l)
	r.Same(old.Device(), must(r.Device(old.Device().Info().Name)))
	r.NoError(old.Device().Close())
	client, server := r.connect(l)
	client.delivers(server)
}

func TestOverlappingConnectsEachFindTheirOwnPeer(t *testing.T) {
	const clients = 24
	r := newRig(t, nil)
	l := r.listen(4)
	var results []<-chan error
	for i := range byte(clients) {
		results = append(results, start(func() error {
			c, err := r.Resolve(r.ctx, l.Addr().String())
			if err != nil {
				return err
			}
			e := end{c, r, must(c.NewQP(nil))}
			if err := c.Connect(r.ctx, []byte{i}); err != nil {
				return err
			}
			if got := c.PrivateData()[0]; got != i {
				return fmt.Errorf("client %d got the answer for %d", i, got)
			}
			return errors.Join(e.send([]byte{i}), c.Disconnect(r.ctx), c.Close())
		}))
	}
	var servers []end
	for range clients { // every request is outstanding before the first is answered
		servers = append(servers, r.withQP(l.Next(r.ctx)))
	}
	for _, server := range servers {
		results = append(results, start(func() error {
			name, message := server.PrivateData()[:1], make([]byte, 1)
			received := server.recv(message)
			acceptErr := server.Accept(r.ctx, name)
			if _, err := received(); err != nil || !bytes.Equal(name, message) {
				return errors.Join(acceptErr, err, fmt.Errorf("client %v sent %v", name, message))
			}
			return acceptErr
		}))
	}
	for _, result := range results {
		r.NoError(<-result)
	}
}

func TestAFullBacklogRefuses(t *testing.T) {
	r := newRig(t, &cm.Config{Backlog: 1})
	l, results := r.listen(4), make(chan error, 2)
	for range 2 {
		client := r.resolve(l.Addr())
		go func() { results <- client.Connect(r.ctx, nil) }()
	}
	r.ErrorIs(<-results, syscall.ECONNREFUSED)
	r.Empty(results, "the other waits")
	r.NoError(l.Close())
	r.ErrorIs(<-results, syscall.ECONNREFUSED)
}

func TestCancellationEndsEachWait(t *testing.T) {
	r := newRig(t, nil)
	l := r.listen(4)
	ctx, cancel := context.WithCancel(r.ctx)
	client, server, result := r.request(ctx, l, nil)
	waiting := start(func() error { _, err := l.Next(ctx); return err })
	cancel()
	r.ErrorIs(<-result, context.Canceled)
	r.ErrorIs(<-waiting, context.Canceled)
	client.ends(context.Canceled)
	_, err := client.q.Query()
	r.ErrorIs(err, net.ErrClosed)

	err = server.Accept(r.ctx, nil)
	r.Error(err, "the client has gone")
	r.NoError(r.ctx.Err())
	r.Error(server.Err())

	_, err = r.Resolve(ctx, l.Addr().String())
	r.ErrorIs(err, context.Canceled)
	_, server, result = r.request(r.ctx, l, nil)
	r.ErrorIs(server.Accept(ctx, nil), context.Canceled)
	r.ErrorIs(<-result, syscall.ECONNREFUSED)

	// A context covers only the set-up.
	ctx, cancel = context.WithCancel(r.ctx)
	client, server, result = r.request(ctx, l, nil)
	r.NoError(errors.Join(server.Accept(ctx, nil), <-result))
	cancel()
	client.delivers(server)
}

func TestDisconnectFlushesBothEnds(t *testing.T) {
	r := newRig(t, nil)
	l := r.listen(4)
	for _, byClose := range []bool{false, true} {
		for _, byServer := range []bool{false, true} {
			leaver, other := r.connect(l)
			if byServer {
				leaver, other = other, leaver
			}
			waits := []func() (cq.Completion, error){leaver.recv(make([]byte, 8)), other.recv(make([]byte, 8))}
			if byClose {
				r.NoError(leaver.Close())
				leaver.ends(net.ErrClosed)
			} else {
				r.NoError(leaver.Disconnect(r.ctx))
				leaver.ends(cm.ErrDisconnected)
			}
			for _, wait := range waits {
				_, err := wait()
				var failure *cq.Error
				r.ErrorAs(err, &failure)
				r.Equal(cq.Flushed, failure.Status)
			}
			r.ErrorIs(other.Err(), cm.ErrDisconnected)
			r.NoError(errors.Join(other.Disconnect(r.ctx), other.Close(), other.Close()))
		}
	}
}

func TestClosingAListenerSparesItsConnections(t *testing.T) {
	r := newRig(t, nil)
	l := r.listen(4)
	client, server, result := r.request(r.ctx, l, nil)
	waiting := start(func() error { _, err := l.Next(r.ctx); return err })
	r.NoError(errors.Join(l.Close(), l.Close()))
	r.ErrorIs(<-waiting, net.ErrClosed)
	r.NoError(errors.Join(server.Accept(r.ctx, nil), <-result))
	server.delivers(client)
}

func TestClosingTheManagerWakesEveryoneAndLeavesNoDescriptor(t *testing.T) {
	countFDs := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	warmUp := newRig(t, nil) // librdmacm keeps a context on each device for good
	warmUp.connect(warmUp.listen(4))
	before := countFDs()

	r := newRig(t, nil)
	l := r.listen(4)
	client, _ := r.connect(l)
	_, _, connecting := r.request(r.ctx, l, nil)
	waiting := start(func() error { _, err := l.Next(r.ctx); return err })
	closers := []<-chan error{start(r.Close), start(r.Close), start(client.Close)}
	for _, closed := range closers {
		r.NoError(<-closed)
	}
	r.ErrorIs(<-connecting, net.ErrClosed)
	r.ErrorIs(<-waiting, net.ErrClosed)
	_, err := r.Resolve(r.ctx, l.Addr().String())
	r.ErrorIs(err, net.ErrClosed)
	_, err = r.Listen(r.ctx, ":0")
	r.ErrorIs(err, net.ErrClosed)
	r.Equal(before, countFDs())
}

// The examples have no "Output" comment, since plain "go test" would run them without a device.
func TestExamplesPrintWhatTheySay(t *testing.T) {
	r := newRig(t, nil)
	read, write, err := os.Pipe()
	r.NoError(err)
	defer read.Close()
	defer func(stdout *os.File) { os.Stdout = stdout }(os.Stdout)
	os.Stdout = write
	Example()
	ExampleConn_Reject()
	r.NoError(write.Close())
	r.Equal("hello\nversion 1 is too old\n", string(must(io.ReadAll(read))))
}
