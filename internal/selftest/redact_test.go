//go:build linux

package selftest

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

func TestAddressesAndNamesAreTakenOutOfText(t *testing.T) {
	r := newRedactor([]string{"gpu7.corp.example", "node-12", "192.0.2.9", "db"})
	for text, want := range map[string]string{
		"dial tcp 192.0.2.1:7471: refused":                         "dial tcp ADDRESS:7471: refused",
		"from 10.0.0.1.":                                           "from ADDRESS.",
		"read tcp [2001:db8::1]:40->[fe80::1%eth0]:7471":           "read tcp [ADDRESS]:40->[ADDRESS%eth0]:7471",
		"GID fe80::783e:8bff:feaa:9c29: no route":                  "GID ADDRESS: no route",
		"GID ::ffff:192.0.2.1 cannot":                              "GID ADDRESS cannot",
		"prefix 2001:db8:: and ::1":                                "prefix ADDRESS and ADDRESS",
		"fe80:0000:0000:0000:0002:c903:0001:0203":                  "ADDRESS",
		"00:00:00:00:00:00:00:00:00:00:255:255:192:00:02:01":       "ADDRESS",
		"GUID 783e8bfffeaa9c29, 0x0002C90300010203":                "GUID ADDRESS, 0xADDRESS",
		"GUID 0002:c903:0001:0203":                                 "GUID ADDRESS",
		"MAC 02:00:5e:10:00:01 or 02-00-5E-10-00-01":               "MAC ADDRESS or ADDRESS",
		"rocex525400c0fe123455:1 on enx525400c0fe12":               "rocexADDRESS:1 on enxADDRESS",
		"(InfiniBand, LID 42, MTU 4096) dlid=0x2a":                 "(InfiniBand, LID ADDRESS, MTU 4096) dlid=ADDRESS",
		"lookup GPU7.corp.example on gpu7, node-12.lab.example: x": "lookup HOST on HOST, HOST: x",
		"db: feedback from 2001:db::1":                             "HOST: feedback from ADDRESS",
		"one\ntwo\x1b[2J":                                          "one; two [2J",
	} {
		require.Equal(t, want, r.text(text))
	}
	for _, text := range []string{
		"mlx5_0:1: byte 7 is 0x2a (vendor code 0x88), invalid 3", "libibverbs.so.1.14.44.0 at 0000:3b:00.0", "Linux 6.12.9", "gpu70",
	} {
		require.Equal(t, text, r.text(text))
	}
}

// A talkativeDriver has a second card, which is named for its GUID and fails with all that is private.
type talkativeDriver struct {
	soft.Host
	secrets []string
}

func (d talkativeDriver) List() ([]string, error) {
	return []string{"soft0", "ibx0002c90300010203"}, nil
}

func (d talkativeDriver) Open(name string) (driver.Device, error) {
	if name == "soft0" {
		return d.Host.Open(name)
	}
	return nil, fmt.Errorf("open %s: %v", name, d.secrets)
}

func TestAReportHasNothingPrivate(t *testing.T) {
	hostName, err := os.Hostname()
	require.NoError(t, err)
	secrets := []string{"192.0.2.77", "2001:db8::77", "02:00:5e:10:00:77", "LID 4177", "on " + hostName + " ", "localhost"}
	talkative := talkativeDriver{card(func(m *soft.Model) {
		m.Attr.GUID, m.Attr.Provider, m.Attr.Firmware = 0x0002c90300010203, "bnxt_re", "227.0.134.0"
	}), secrets}
	t.Setenv("VERBENA_DEVICE", "soft0,ibx0002c90300010203")
	t.Setenv("VERBENA_DISABLE", "windows")
	folder := t.TempDir()
	t.Setenv("VERBENA_SHM_DIR", folder)
	o := between(t, talkative, talkative)
	_, port, _ := net.SplitHostPort(o.Server)
	o.Server = "localhost:" + port

	r := connected(t, o)
	r.step("talks", func() (string, error) { return "", fmt.Errorf("%v over %v", secrets, r.route.Server.GID) })
	text, err := json.Marshal(r.report.redacted(r.private))
	require.NoError(t, err)
	for _, secret := range append(secrets, "0002c903", "127.0.0.1", folder, r.route.Client.GID.String(), r.route.Server.GID.String()) {
		require.NotContains(t, string(text), secret)
	}
	for _, fact := range []string{"bnxt_re", "227.0.134.0", `"VERBENA_DISABLE":"windows"`, "open ibxADDRESS: [ADDRESS"} {
		require.Contains(t, string(text), fact)
	}
}
