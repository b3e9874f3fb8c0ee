package fabric

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func infiniBandPort(address string, needsGRH bool, pkeys ...uint16) *described {
	return &described{
		ports: []driver.PortAttr{{State: driver.PortActive, LinkLayer: driver.LinkInfiniBand, MTU: 4096, LID: 7, NeedsGRH: needsGRH}},
		table: []driver.GIDEntry{{GID: gid(address)}, {Index: 1, GID: gid("fe80::99")}}, pkeys: pkeys,
	}
}

func first(t *testing.T, dev *described, only Restriction) Candidate {
	h := at("192.0.2.9")
	h.Restriction = only
	got, err := candidates(dev, nil, h)
	require.NoError(t, err)
	return got[0]
}

// told is a candidate as a peer gets it.
func told(t *testing.T, c Candidate) (received Candidate) {
	text, err := json.Marshal(c)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &received))
	return received
}

func TestAGlobalHeaderIsSentOnlyWhereItIsNeeded(t *testing.T) {
	plain := first(t, infiniBandPort("fe80::7", false), Restriction{})
	released := plain
	released.LIDOnly = false
	for name, c := range map[string]struct {
		peer   Candidate
		global bool
	}{
		"the same subnet":    {first(t, infiniBandPort("fe80::8", false), Restriction{}), false},
		"a port that asks":   {first(t, infiniBandPort("fe80::8", true), Restriction{}), true},
		"another subnet":     {first(t, infiniBandPort("fec0::8", false), Restriction{}), true},
		"an earlier release": {released, true},
	} {
		require.Equal(t, c.global, Address(plain, told(t, c.peer), 0, 0).Global, name)
		require.Equal(t, c.global, Address(c.peer, told(t, plain), 0, 0).Global, name)
	}
}

func TestBothEndsChooseOnePartitionInWhichTheyCanTalk(t *testing.T) {
	for name, c := range map[string]struct {
		ours, theirs []uint16
		only         uint16
		want         [2]uint16 // the indexes
	}{
		"the default":              {ours: []uint16{0xffff, 0x8001}, theirs: []uint16{0x7fff, 0x8001}},
		"limited in the default":   {ours: []uint16{0x7fff, 0, 0x8005, 0x8003}, theirs: []uint16{0x7fff, 0x0003, 0x8005}, want: [2]uint16{3, 1}},
		"both kinds of membership": {ours: []uint16{0x7fff, 0x0002, 0x8002}, theirs: []uint16{0x7fff, 0x0002, 0x8002}, want: [2]uint16{2, 2}},
		"set at one end":           {ours: []uint16{0xffff, 0x8001, 0x8002}, theirs: []uint16{0xffff, 0x8002, 0x8001}, only: 2, want: [2]uint16{2, 1}},
		"a peer that names none":   {ours: []uint16{0xffff, 0x8001}, only: 0x8001, want: [2]uint16{1, 0}},
	} {
		ours, theirs := first(t, infiniBandPort("fe80::7", false, c.ours...), Restriction{PKey: c.only}), first(t, infiniBandPort("fe80::8", false, c.theirs...), Restriction{})
		here, err := PKeyIndex(ours, told(t, theirs))
		require.NoError(t, err, name)
		there, err := PKeyIndex(theirs, told(t, ours))
		require.NoError(t, err, name)
		require.Equal(t, c.want, [2]uint16{here, there}, name)
	}
	limited := first(t, infiniBandPort("fe80::7", false, 0x7fff), Restriction{})
	_, err := PKeyIndex(limited, limited)
	require.ErrorContains(t, err, "share no partition in which one is a full member: ours has the keys [0x7fff]")
}

func TestARestrictionChoosesOrSaysWhatThePortHas(t *testing.T) {
	require.Equal(t, 0, first(t, roce(both("10.1.0.5")), Restriction{GIDIndex: new(0)}).GIDIndex)
	require.Equal(t, 1, first(t, infiniBandPort("fe80::7", false), Restriction{GIDIndex: new(1)}).GIDIndex)
	for want, only := range map[string]Restriction{
		"1 fe80::99 (InfiniBand)]: none has the GID index that is set":          {GIDIndex: new(5)},
		"is not in the partition 0x8002 that is set, and has the keys [0xffff]": {PKey: 0x8002},
	} {
		h := at("192.0.2.9")
		h.Restriction = only
		_, err := candidates(infiniBandPort("fe80::7", false, 0xffff), nil, h)
		require.ErrorIs(t, err, driver.ErrNoDevice)
		require.ErrorContains(t, err, want)
	}
}
