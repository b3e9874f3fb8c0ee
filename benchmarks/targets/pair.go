package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
)

// runJob measures one job, given as JSON, against a second process and prints its sample as JSON.
// What the text leaves out is as in one-way messages of 64 bytes on one connection. If profiles is
// not empty, the two processes write client.prof and server.prof to that folder.
func runJob(ctx context.Context, text string, duration time.Duration, profiles string, out io.Writer) error {
	job := messages("", bench.OneWay, 64)
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&job); err != nil {
		return fmt.Errorf("invalid job: %w", err)
	}
	if err := os.Setenv(profilesVariable, profiles); err != nil {
		return err
	}
	stop, err := startProfile("client.prof")
	if err != nil {
		return err
	}
	s, err := measureJob(ctx, profiledJobs, job, duration)
	if err = errors.Join(err, stop()); err != nil {
		return err
	}
	return json.NewEncoder(out).Encode(s)
}

// inNewPair measures a job with both of its ends in new processes.
func inNewPair(ctx context.Context, launch launcher, job bench.Job, duration time.Duration) (s sample, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(job)
	if err != nil {
		return nil, err
	}
	args := launch(self, "-job", string(text), "-duration", duration.String())
	var complaints bytes.Buffer
	client := exec.CommandContext(ctx, args[0], args[1:]...)
	client.Stderr, client.WaitDelay = &complaints, 10*time.Second
	output, err := client.Output()
	if err != nil {
		return nil, fmt.Errorf("%v: %w; it ended with %q", job, err, tail(&complaints))
	}
	err = json.Unmarshal(output, &s)
	return s, err
}

// secondWorstProbe takes a job's median in many new pairs of processes, and keeps the second worst.
// It shows whether a pair can settle into a slow state.
func secondWorstProbe(job bench.Job, pairs int) *probe {
	return &probe{name: "Verbena", take: func(ctx context.Context, r *rig) (sample, error) {
		var medians []float64
		for range r.crowd(pairs) {
			s, err := inNewPair(ctx, directly, job, r.duration(hostTime/3))
			if err != nil {
				return nil, err
			}
			medians = append(medians, s[median])
		}
		slices.Sort(medians)
		return sample{median: medians[len(medians)-2]}, nil
	}}
}
