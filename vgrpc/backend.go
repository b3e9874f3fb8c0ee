package vgrpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

// A backend keeps a route to one server. Each time that it connects, it tries Verbena first.
type backend struct {
	location location
	config   *ClientConfig
	client   *rpc.Client
	// report gives the route, or else why there is none. With neither, it is connecting.
	report  func(*route, error)
	retired sync.WaitGroup // routes whose calls have yet to end
	watched sync.WaitGroup // connections whose end the stats handlers have yet to hear of
}

func newBackend(dialer rpc.Dialer, at location, config *ClientConfig) *backend {
	if ep, ok := dialer.(*channel.Endpoint); ok {
		dialer = channel.Dialer{Endpoint: ep}
	}
	if named, ok := dialer.(channel.Dialer); ok && named.ServerName == "" {
		named.ServerName = cmp.Or(config.Authority, at.given)
		if host, _, err := net.SplitHostPort(named.ServerName); err == nil {
			named.ServerName = host
		}
		dialer = named
	}
	return &backend{location: at, config: config, client: rpc.NewClient(dialer, at.address)}
}

// run connects for as long as the server is wanted, and returns once its calls have ended too. The end of
// open, from which wanted derives, fails them.
func (b *backend) run(open, wanted context.Context) {
	for wanted.Err() == nil {
		session, err := b.client.Session(wanted) // which waits out a back-off
		if err == nil {
			b.useSession(open, wanted, session)
		} else if len(b.config.Fallback) > 0 && errors.Is(err, channel.ErrNotVerbena) {
			err = b.usePlain(open, wanted)
		}
		b.report(nil, err)
	}
	b.retired.Wait()
	_ = b.client.Close() // it cannot fail
	b.watched.Wait()
}

func (b *backend) useSession(open, wanted context.Context, session *rpc.Session) {
	conn := session.Conn()
	r := &route{session: session, peer: peerOf(conn), idle: make(chan struct{}, 1)}
	_, ended := observers(b.config.StatsHandlers).connected(context.Background(), true, conn)
	b.report(r, nil)
	select {
	case <-session.Retired():
	case <-wanted.Done():
	}
	b.retired.Go(func() { r.drain(open) })
	b.watched.Go(func() {
		<-conn.Done()
		ended()
	})
}

// usePlain returns nil if the route was up.
func (b *backend) usePlain(open, wanted context.Context) error {
	conn, err := b.config.dialPlain(b.location.address, b.location.given)
	if err != nil {
		return err
	}
	r := &route{plain: conn, idle: make(chan struct{}, 1)}
	defer b.retired.Go(func() {
		r.drain(open)
		_ = conn.Close() // only a second Close fails
	})
	conn.Connect()
	state := conn.GetState()
	for (state == connectivity.Idle || state == connectivity.Connecting) && conn.WaitForStateChange(wanted, state) {
		state = conn.GetState()
		conn.Connect()
	}
	if state != connectivity.Ready {
		// grpc-go gives the reason only to a call, which fails at once in this state.
		return fmt.Errorf("the server is not Verbena's, and ordinary gRPC failed too: %w", conn.Invoke(wanted, "", nil, nil, grpc.WaitForReady(false)))
	}
	b.report(r, nil)
	conn.WaitForStateChange(wanted, connectivity.Ready)
	return nil
}
