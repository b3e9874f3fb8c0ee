package handshake

import (
	"crypto/sha256"
	"encoding/hex"
	"os"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// A Host identifies where a process runs, which tells whether shared memory is worth trying. It
// proves nothing: the Unix socket's credentials and the probe do that.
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

// separation says why the senders of two hellos cannot share memory.
func separation(a, b *wire.Hello) error {
	switch {
	case a.Host != b.Host:
		return ErrOtherHost
	case a.Network != b.Network:
		return ErrOtherNetwork
	case a.User != b.User:
		return ErrOtherUser
	}
	return nil
}
