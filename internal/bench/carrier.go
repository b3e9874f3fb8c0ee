package bench

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
)

// A carrier makes the connections of one job, at one end.
type carrier interface {
	listen(address string) (net.Addr, error)
	accept(ctx context.Context, job Job) (link, error)
	dial(ctx context.Context, address string, job Job) (link, error)
	usage() Usage  // the library's counters only
	pooled() int64 // bytes
	io.Closer
}

// A link is one end of one connection.
type link interface {
	// drive runs the client's side of a pass.
	drive(ctx context.Context, p *pass) error
	// answer runs the server's side of a pass. It returns io.EOF if the client closed instead.
	answer(ctx context.Context) error
	io.Closer
}

func openCarrier(job Job) (carrier, error) {
	if job.Via == TCP {
		return &tcpCarrier{}, nil
	}
	return openEndpoint(job)
}

// closeLinks closes many at a time, since each may wait for its peer.
func closeLinks(links []link) error {
	errs := make([]error, len(links))
	inParallel(len(links), 64, func(i int) {
		if links[i] != nil {
			errs[i] = links[i].Close()
		}
	})
	return firstError(errs)
}

func inParallel(n, width int, do func(i int)) {
	var workers sync.WaitGroup
	for first := range min(n, width) {
		workers.Go(func() {
			for i := first; i < n; i += width {
				do(i)
			}
		})
	}
	workers.Wait()
}

func firstError(errs []error) error {
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return nil
}

// touch gives memory pages of its own. Untouched pages are all one page of zeros, which is always
// in the cache and would flatter a copy.
func touch(memory []byte) {
	for i := 0; i < len(memory); i += 4096 {
		memory[i] = 1
	}
}

// tcpCarrier is package net with its defaults.
type tcpCarrier struct{ listener net.Listener }

func (c *tcpCarrier) listen(address string) (_ net.Addr, err error) {
	if c.listener, err = net.Listen("tcp", address); err != nil {
		return nil, err
	}
	return c.listener.Addr(), nil
}

func (c *tcpCarrier) accept(ctx context.Context, job Job) (link, error) {
	return acceptStream(ctx, c.listener, job)
}

func (c *tcpCarrier) dial(ctx context.Context, address string, job Job) (link, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return newStreamLink(conn, job), nil
}

func (c *tcpCarrier) usage() Usage  { return Usage{} }
func (c *tcpCarrier) pooled() int64 { return 0 }

func (c *tcpCarrier) Close() error {
	if c.listener == nil {
		return nil
	}
	if err := c.listener.Close(); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}
