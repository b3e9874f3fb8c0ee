package handshake

import (
	"crypto/sha256"
	"encoding/hex"
	"os"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Host identifies where a process runs, which tells whether shared memory is worth trying. It
// proves nothing: the meeting on a Unix socket does that.
type Host struct {
	Boot    string // a digest of the kernel's boot id
	Network string // a digest of the network namespace
	User    int
}

// IdentifyHost describes this process. It treats what it cannot read as empty, and leaves the
// verdict to the attempt. Tests pass a disguise to make one host look like several.
func IdentifyHost(disguise string) Host {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/self/ns/net")
	return Host{Boot: digest(string(boot) + disguise), Network: digest(string(boot) + namespace), User: os.Geteuid()}
}

func digest(text string) string {
	sum := sha256.Sum256([]byte("verbena " + text))
	return hex.EncodeToString(sum[:8])
}

// unknownBoot is the Boot of a process that cannot read it, as without /proc.
var unknownBoot = digest("")

// separation says why the senders of two hellos need not try to share memory. On the native transport,
// only their meeting can tell of namespaces and users.
func separation(a, b *wire.Hello) error {
	switch {
	case bothHave(a, b, wire.FeatureNativeSHM):
		// Some containers have a boot id of their own, so a folder in common overrules it.
		if a.Host != b.Host && a.Host != unknownBoot && b.Host != unknownBoot && (!a.Folder || !b.Folder) {
			return ErrOtherHost
		}
	case a.Host != b.Host:
		return ErrOtherHost
	case a.Network != b.Network:
		return ErrOtherNetwork
	case a.User != b.User:
		return ErrOtherUser
	}
	return nil
}

// mayMeet reports whether a client could try the native shm transport.
func mayMeet(server, client *wire.Hello) bool {
	return bothHave(server, client, wire.FeatureNativeSHM) && client.Offers(wire.SHM, wire.Version2) && separation(server, client) == nil
}

func bothHave(a, b *wire.Hello, feature wire.Feature) bool {
	return a.Features.Has(feature) && b.Features.Has(feature)
}
