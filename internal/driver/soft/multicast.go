//go:build linux

package soft

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A group is a multicast group that queue pairs of this context have joined. Senders find the context
// by an abstract socket, named for the group and the context, which does nothing but exist.
type group struct {
	qps    []*qp
	marker int
}

func isMulticast(gid driver.GID) bool { return gid[0] == 0xff }

func markerPrefix(gid driver.GID) string { return socketName(gid) + "/" }

func (q *qp) AttachMulticast(gid driver.GID, _ uint16) (err error) {
	d := q.dev
	if err := d.begin(CallAttachMulticast); err != nil {
		return err
	}
	defer d.finish(CallAttachMulticast)
	g := d.groups[gid]
	switch {
	case q.closed:
		return errClosed
	case !d.model.has(driver.CapMulticast):
		return unsupported(driver.CapMulticast)
	case q.typ != driver.UD || !isMulticast(gid):
		return invalid("multicast needs a UD queue pair and a multicast GID, not %v and %v", q.typ, gid)
	case g == nil && len(d.groups) >= d.model.Attr.MaxMulticastSets:
		return fmt.Errorf("the device's %d multicast groups are all in use: %w", len(d.groups), syscall.ENOMEM)
	case g == nil:
		g = new(group)
		if g.marker, err = bindAbstract(markerPrefix(gid) + hex.EncodeToString(d.gid[:])); err != nil {
			return err
		}
		if d.groups == nil {
			d.groups = make(map[driver.GID]*group)
		}
		d.groups[gid] = g
	}
	if !slices.Contains(g.qps, q) {
		g.qps = append(g.qps, q)
		q.groups++
	}
	return nil
}

func (q *qp) DetachMulticast(gid driver.GID, _ uint16) error {
	d := q.dev
	d.mu.Lock()
	defer d.unlock()
	g := d.groups[gid]
	if g == nil || !slices.Contains(g.qps, q) {
		return invalid("the queue pair is not in group %v", gid)
	}
	d.catchUp()
	q.groups--
	if g.qps = slices.DeleteFunc(g.qps, func(other *qp) bool { return other == q }); len(g.qps) == 0 {
		d.discard(g.marker)
		delete(d.groups, gid)
	}
	return nil
}

// findMembers adds links to the contexts that have joined the group, and drops those that ended. One
// that cannot be reached, such as another user's, is left out.
func (a *ah) findMembers() {
	d := a.pd.dev
	present := make(map[driver.GID]bool)
	if d.groups[a.address.GID] != nil {
		present[d.gid] = true
	}
	sockets, _ := os.ReadFile("/proc/net/unix") // without it, only this context is found
	for _, rest := range bytes.Split(sockets, []byte(markerPrefix(a.address.GID)))[1:] {
		var gid driver.GID
		if digits := hex.EncodedLen(len(gid)); len(rest) >= digits {
			if _, err := hex.Decode(gid[:], rest[:digits]); err == nil {
				present[gid] = true
			}
		}
	}
	if a.members == nil {
		a.members = make(map[driver.GID]*link)
	}
	for gid := range present {
		if l := a.members[gid]; l == nil || l.err != nil {
			if l, err := d.neighbour(gid); err == nil {
				a.members[gid] = l
			}
		}
	}
	for gid, l := range a.members {
		if l.err != nil {
			delete(a.members, gid)
		}
	}
}
