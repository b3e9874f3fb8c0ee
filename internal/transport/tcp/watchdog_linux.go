package tcp

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// A watchdog gives a socket keep-alives, and a user timeout while its peer fails to answer. It cannot
// leave that timeout on, because the kernel also applies it to a healthy peer that is not reading.
// It starts at its first tick, so a short connection costs no system call.
type watchdog struct{ started, suspicious bool }

// tick ignores errors: only a closed socket refuses these calls.
func (w *watchdog) tick(socket *net.TCPConn, timeout time.Duration) {
	if !w.started {
		w.started = true
		const probes, longest = 4, 9 * time.Hour // the kernel takes no more than 32,767 s
		step := min(timeout/(probes+2), longest/2)
		_ = socket.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: 2 * step, Interval: step, Count: probes})
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil {
			return
		}
		suspicious := info.Retransmits > 0 || info.Probes > 1 // one probe may just be on its way
		if suspicious != w.suspicious {
			w.suspicious = suspicious
			limit := 0
			if suspicious {
				limit = int(min(timeout.Milliseconds(), 1<<31-1))
			}
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, limit)
		}
	})
}
