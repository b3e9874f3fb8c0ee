package main

import (
	"context"
	"fmt"
	"net"
	"strings"

	"github.com/verbena-rdma/verbena/internal/bench"
)

// serve is the far end of bench, doctor and selftest. Ctrl-C is its normal end.
func serve(ctx context.Context, c *console, p peerFlags, server bench.Server) error {
	if err := bench.CheckSettings(p.settings); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", p.listen)
	if err != nil {
		return err
	}
	fmt.Fprintf(c.stderr, "Listening on %v. Stop with Ctrl-C.\n", listener.Addr())
	server.Device, server.NextPort = p.settings.Device, !strings.HasSuffix(p.listen, ":0")
	server.Report = func(client net.Addr, job bench.Job, err error) { c.served(client, job.String(), err) }
	return server.Serve(ctx, listener)
}

// served logs how a client's job or check ended.
func (c *console) served(client net.Addr, what string, err error) {
	outcome := "done"
	if err != nil {
		outcome = err.Error()
	}
	fmt.Fprintf(c.stderr, "%v: %s: %s\n", client, what, outcome)
}
