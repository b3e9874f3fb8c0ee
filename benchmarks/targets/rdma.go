package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/bench"
)

func haveDevice() bool {
	nodes, _ := filepath.Glob("/sys/class/infiniband_verbs/uverbs*") // the pattern is valid
	return len(nodes) > 0
}

// A NIC is the port and GID that Verbena chose, which the peers are then given too.
type card struct {
	bench.Path
	gidIndex int // -1 on InfiniBand, which needs none
}

func (c card) flags(gidFlag string) []string {
	flags := []string{"-d", c.Device, "-i", fmt.Sprint(c.Port)}
	if c.gidIndex >= 0 {
		flags = append(flags, gidFlag, fmt.Sprint(c.gidIndex))
	}
	return flags
}

func (r *rig) findCard(ctx context.Context) (c card, err error) {
	if r.card != nil {
		return *r.card, nil
	}
	_, err = withServer(ctx, bench.RoleJobs, func(address string) (_ sample, err error) {
		_, c.Path, err = bench.Run(ctx, address, messages("rdma", bench.RoundTrip, 64), bench.Limit{Count: 1})
		return nil, err
	})
	if err != nil {
		return c, err
	}
	if c.gidIndex = -1; c.Link != "InfiniBand" {
		if c.gidIndex, err = gidIndex(c.Path); err != nil {
			return c, err
		}
	}
	r.card = &c
	return c, nil
}

// gidIndex finds the path's GID in its port's table, as RoCE v2 if it is there as that.
func gidIndex(path bench.Path) (int, error) {
	want, err := netip.ParseAddr(path.GID)
	if err != nil {
		return 0, err
	}
	found, port := -1, fmt.Sprintf("/sys/class/infiniband/%s/ports/%d", path.Device, path.Port)
	for i := range 256 {
		text, _ := os.ReadFile(fmt.Sprint(port, "/gids/", i)) // an empty slot may be unreadable
		if gid, err := netip.ParseAddr(strings.TrimSpace(string(text))); err != nil || gid.Unmap() != want.Unmap() {
			continue
		}
		found = i
		if kind, _ := os.ReadFile(fmt.Sprint(port, "/gid_attrs/types/", i)); strings.Contains(string(kind), "v2") {
			break
		}
	}
	if found < 0 {
		return 0, fmt.Errorf("GID %v is not in %s/gids", want, port)
	}
	return found, nil
}

// inGuest runs this program again, in one boot of a Soft-RoCE guest, for the rdma targets.
func (o options) inGuest(ctx context.Context) (part report, err error) {
	self, err := os.Executable()
	if err != nil {
		return part, err
	}
	shared, err := os.MkdirTemp("", "verbena-targets")
	if err != nil {
		return part, err
	}
	defer os.RemoveAll(shared)
	fmt.Fprintln(os.Stderr, "starting a Soft-RoCE guest for the rdma rows")
	guest := exec.CommandContext(ctx, o.guest, "sh", "-c", `exec "$@" -json "$RXE_OUT/rdma.json"`, "sh",
		self, "-table=false", "-where", string(onRDMA), "-rows", o.rows, "-runs", fmt.Sprint(o.runs), fmt.Sprint("-quick=", o.quick))
	guest.Env = append(os.Environ(), "RXE_OUT="+shared, fmt.Sprint("RXE_TIMEOUT=", 120+90*o.runs))
	var output bytes.Buffer
	guest.Stderr = io.MultiWriter(os.Stderr, &output)
	guest.Stdout = guest.Stderr
	guest.Cancel = func() error { return guest.Process.Signal(syscall.SIGTERM) } // lets the script stop QEMU
	if err := guest.Run(); err != nil {
		return part, fmt.Errorf("guest: %w; it ended with %q", err, tail(&output))
	}
	text, err := os.ReadFile(filepath.Join(shared, "rdma.json"))
	if err == nil {
		err = json.Unmarshal(text, &part)
	}
	for i := range part.Machines {
		part.Machines[i].Emulated = true
	}
	return part, err
}
