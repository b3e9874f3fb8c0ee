package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/bench"
)

// A site is where the processes of a measurement run: on this machine as it is, which is the zero
// value, or on the modelled NIC.
type site struct {
	modelled bool
	settings []string // of the model, as NAME=value
}

// largestCopied is the longest message whose bytes the model copies. It copies only the ends of a
// longer one, since a NIC's DMA costs no processor time.
const largestCopied = 256

// model is the site for messages of a size.
func model(size int) site {
	if size > largestCopied {
		return site{true, []string{"SIMNIC_COPY=512"}}
	}
	return site{modelled: true}
}

// withCards gives each process at a modelled site that many cards of a speed.
func (s site) withCards(cards, gbps int) site {
	s.settings = append(slices.Clone(s.settings), fmt.Sprint("SIMNIC_DEVICES=", cards), fmt.Sprint("SIMNIC_GBPS=", gbps))
	return s
}

// lesser takes shared receive queues and memory windows from the cards of a modelled site.
func (s site) lesser() site {
	s.settings = append(slices.Clone(s.settings), "SIMNIC_NO_SRQ=1", "SIMNIC_NO_WINDOWS=1")
	return s
}

// A launcher turns a command line into one that runs at a site.
type launcher func(args ...string) []string

func directly(args ...string) []string { return args }

// visit calls use with a launcher whose processes can reach each other. On the model they get a
// world of their own, since one does not last for many processes.
func (s site) visit(r *rig, use func(launcher) (sample, error)) (sample, error) {
	if !s.modelled {
		return use(directly)
	}
	if r.simnic == "" {
		return nil, errors.New("the modelled card needs -simnic")
	}
	world, err := os.MkdirTemp("/dev/shm", "simnic.")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(world)
	return use(func(args ...string) []string {
		return slices.Concat([]string{r.simnic, "--world", world, "env"}, s.settings, args)
	})
}

// cardFlags gives the flags that put one of rdma-core's tools on the port that Verbena uses.
func (s site) cardFlags(ctx context.Context, r *rig, gidFlag string) (flags []string, mtu int, err error) {
	if s.modelled { // it has one port
		return nil, 4096, nil
	}
	c, err := r.findCard(ctx)
	return c.flags(gidFlag), c.MTU, err
}

// usual is the length of a measurement on a NIC.
func (s site) usual() time.Duration {
	if s.modelled {
		return hostTime
	}
	return rdmaTime
}

// modelProbe runs a job at a modelled site.
func modelProbe(at site, work bench.Work, size int) *probe {
	job := messages("rdma", work, size)
	job.Hollow = true
	return &probe{name: "Verbena", take: func(ctx context.Context, r *rig) (sample, error) {
		return at.visit(r, func(launch launcher) (sample, error) {
			return inNewPair(ctx, launch, job, r.duration(hostTime))
		})
	}}
}
