package main

import (
	"context"
	"fmt"
	"net"
	"strings"

	"github.com/verbena-rdma/verbena/internal/bench"
)

// serve is the far end of both bench and doctor. Ctrl-C is its normal end.
func serve(ctx context.Context, c *console, p peerFlags) error {
	if err := bench.CheckSettings(p.settings); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", p.listen)
	if err != nil {
		return err
	}
	fmt.Fprintf(c.stderr, "Listening on %v. Stop with Ctrl-C.\n", listener.Addr())
	return bench.Server{
		Device:   p.settings.Device,
		NextPort: !strings.HasSuffix(p.listen, ":0"),
		Report: func(client net.Addr, job bench.Job, err error) {
			outcome := "done"
			if err != nil {
				outcome = err.Error()
			}
			fmt.Fprintf(c.stderr, "%v: %v: %s\n", client, job, outcome)
		},
	}.Serve(ctx, listener)
}
