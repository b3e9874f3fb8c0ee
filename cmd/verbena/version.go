package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"runtime"
	"runtime/debug"

	"github.com/verbena-rdma/verbena/internal/diagnose"
)

const versionHelp = `Usage: verbena version [--json]

Version prints the version of Verbena and of Go, and whether this build can use real devices.
`

type versionReport struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
	RDMA     bool   `json:"rdma"`
}

func declareVersion(*flag.FlagSet) action {
	return func(_ context.Context, c *console, _ []string) error { return c.show(version()) }
}

func version() versionReport {
	r := versionReport{"(devel)", runtime.Version(), runtime.GOOS + "/" + runtime.GOARCH, diagnose.Build() == nil}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		r.Version = info.Main.Version
	}
	return r
}

func (r versionReport) print(w io.Writer, _ bool) {
	fmt.Fprintf(w, "verbena %s %s %s", r.Version, r.Go, r.Platform)
	if !r.RDMA {
		fmt.Fprint(w, " (this build cannot use real devices)")
	}
	fmt.Fprintln(w)
}
