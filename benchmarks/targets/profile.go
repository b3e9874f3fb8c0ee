package main

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"runtime/pprof"

	"github.com/verbena-rdma/verbena/internal/bench"
)

const (
	// profilesVariable names the folder for CPU profiles, to both processes of a job.
	profilesVariable = "VERBENA_BENCH_PROFILES"
	// profiledJobs is the role of a job server that may be profiled.
	profiledJobs = "profiled jobs"
)

// startProfile does nothing unless there is a folder for profiles.
func startProfile(name string) (stop func() error, err error) {
	folder := os.Getenv(profilesVariable)
	if folder == "" {
		return func() error { return nil }, nil
	}
	file, err := os.Create(filepath.Join(folder, name))
	if err != nil {
		return nil, err
	}
	if err := pprof.StartCPUProfile(file); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return func() error {
		pprof.StopCPUProfile()
		return file.Close()
	}, nil
}

func profiled(serve bench.Role) bench.Role {
	return func(ctx context.Context, announce func(net.Addr)) error {
		stop, err := startProfile("server.prof")
		if err != nil {
			return err
		}
		return errors.Join(serve(ctx, announce), stop())
	}
}
