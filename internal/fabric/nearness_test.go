package fabric

import (
	"encoding/json"
	"net/netip"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

// cpuFiles describes a process and the device card1.
func cpuFiles(allowed, local string) fstest.MapFS {
	return fstest.MapFS{
		"proc/self/status": {Data: []byte("Name:\tx\nCpus_allowed:\tff\nCpus_allowed_list:\t" + allowed + "\nMems_allowed_list:\t0-1\n")},
		"sys/class/infiniband/card1/device/local_cpulist": {Data: []byte(local + "\n")},
	}
}

func TestADeviceIsFarIfItSharesNoCPUWithTheProcess(t *testing.T) {
	for _, c := range []struct {
		allowed, local string
		far            bool
	}{
		{"0-15,32-47", "16-31,48-63", true},
		{"1,3", "0,2,4", true},
		{"2000", "0-1999", true},
		{"0-63", "16-31", false},
		{"0-16", "16-31", false},
		{"0,63", "16-31,48-63", false},
		{"0-15", "", false},
		{"", "16-31", false},
		{"0-15", "31-16", false},
		{"0-15", "16,x", false},
	} {
		require.Equal(t, c.far, newFarTest(cpuFiles(c.allowed, c.local))("card1"), c)
	}
	files := cpuFiles("0", "1")
	delete(files, "proc/self/status")
	require.False(t, newFarTest(files)("card1"))
}

func TestASurveyMarksFarDevicesAndKeepsTheirRanks(t *testing.T) {
	_, survey := newCountedHost()
	survey.root = cpuFiles("0", "1")
	found, err := survey.Candidates(nil, netip.Addr{})
	require.NoError(t, err)
	near, far := found[0], found[1]
	require.False(t, near.Far)
	text, err := json.Marshal(far)
	require.NoError(t, err)
	require.Contains(t, string(text), `"far":true`)
	far.Far = false
	require.Equal(t, near, far)
}
