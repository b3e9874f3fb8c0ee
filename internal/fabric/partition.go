package fabric

import (
	"encoding/json"
	"fmt"
	"slices"
)

const (
	// fullMember is the bit of a partition key that lets its port talk to every other member. Limited members
	// cannot talk to each other.
	fullMember = 0x8000
	// maxPartitions is how many of a port's keys are offered.
	maxPartitions = 8
)

// Partitions lists the first partition keys of an InfiniBand port, in the order of its table. It is empty for a
// port of another kind, and for a peer that did not say.
type Partitions struct {
	count   int
	keys    [maxPartitions]uint16
	indexes [maxPartitions]uint16 // in the table; a peer is not told these
}

// partitionsOf lists the valid keys of a table or, unless only is 0, those of that one partition.
func partitionsOf(table []uint16, only uint16) (p Partitions) {
	for index, key := range table {
		if partition(key) != 0 && (only == 0 || partition(key) == partition(only)) && p.count < maxPartitions {
			p.keys[p.count], p.indexes[p.count] = key, uint16(index)
			p.count++
		}
	}
	return p
}

func partition(key uint16) uint16 { return key &^ fullMember }

func (p *Partitions) list() []uint16 { return p.keys[:p.count] }

// MarshalJSON writes the keys.
func (p Partitions) MarshalJSON() ([]byte, error) { return json.Marshal(p.list()) }

// UnmarshalJSON keeps as many keys as a host offers.
func (p *Partitions) UnmarshalJSON(text []byte) error {
	var keys []uint16
	err := json.Unmarshal(text, &keys)
	*p = Partitions{}
	p.count = copy(p.keys[:], keys)
	return err
}

// PKeyIndex is where local's table has the key of the partition that two ports should use. Each end finds the same
// one: that of their first keys if those can talk, and otherwise the lowest in which they can.
func PKeyIndex(local, remote Candidate) (uint16, error) {
	ours, theirs := local.Partitions.list(), remote.Partitions.list()
	talk := func(a, b uint16) bool { return partition(a) == partition(b) && (a|b)&fullMember != 0 }
	if len(ours) == 0 || len(theirs) == 0 || talk(ours[0], theirs[0]) {
		return local.Partitions.indexes[0], nil
	}
	order := func(key uint16) uint16 { return partition(key)<<1 | ^key>>15 } // a full member's key first
	best := -1
	for i, key := range ours {
		if slices.ContainsFunc(theirs, func(other uint16) bool { return talk(key, other) }) && (best < 0 || order(key) < order(ours[best])) {
			best = i
		}
	}
	if best < 0 {
		return 0, fmt.Errorf("the ports share no partition in which one is a full member: ours has the keys %#04x and the peer's %#04x", ours, theirs)
	}
	return local.Partitions.indexes[best], nil
}
