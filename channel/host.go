package channel

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"os"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// A hostIdentity tells whether shared memory is worth trying. It proves nothing: the Unix
// socket's credentials and the probe do that.
type hostIdentity struct {
	host, network string
	user          int
}

// identifyHost treats what it cannot read as empty, and leaves the verdict to the attempt.
func identifyHost(disguise string) hostIdentity {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/self/ns/net")
	return hostIdentity{digest(string(boot) + disguise), digest(string(boot) + namespace), os.Geteuid()}
}

func digest(text string) string {
	sum := sha256.Sum256([]byte("verbena " + text))
	return hex.EncodeToString(sum[:8])
}

var (
	errOtherHost    = errors.New("the peer is on another host")
	errOtherNetwork = errors.New("the peer is in another network namespace")
	errOtherUser    = errors.New("the peer runs as another user")
)

// separation says why two endpoints cannot share memory.
func separation(a, b *wire.Hello) error {
	switch {
	case a.Host != b.Host:
		return errOtherHost
	case a.Network != b.Network:
		return errOtherNetwork
	case a.User != b.User:
		return errOtherUser
	}
	return nil
}
