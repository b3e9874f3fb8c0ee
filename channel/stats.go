package channel

import "net"

// ConnStats counts the work of a connection.
type ConnStats struct {
	MessagesSent     uint64
	MessagesReceived uint64
	BytesSent        uint64 // of payload
	BytesReceived    uint64
	// BytesRead and BytesWritten count this end's operations and block lists on the peer's grants.
	BytesRead    uint64
	BytesWritten uint64
	// BytesCopied counts every copy of payload but three kinds: that of a message of up to 256
	// bytes, a Stream's one each way, and those that stand for the wire on SHM and TCP.
	BytesCopied uint64
	// CreditStalls counts the sends that had to wait for the peer to receive.
	CreditStalls uint64
	// Doorbells counts the posts to the send queue, ring or socket, each of one or more requests. It
	// leaves out those that only settle the receives of a NIC without a shared receive queue.
	Doorbells uint64
	// Failovers counts the rails that have failed while the connection went on.
	Failovers uint64
	// InFlight is how many requests the device has not yet reported done.
	InFlight int
}

func (s *ConnStats) add(more ConnStats) {
	s.MessagesSent += more.MessagesSent
	s.MessagesReceived += more.MessagesReceived
	s.BytesSent += more.BytesSent
	s.BytesReceived += more.BytesReceived
	s.BytesRead += more.BytesRead
	s.BytesWritten += more.BytesWritten
	s.BytesCopied += more.BytesCopied
	s.CreditStalls += more.CreditStalls
	s.Doorbells += more.Doorbells
	s.Failovers += more.Failovers
	s.InFlight += more.InFlight
}

// Stats takes a snapshot of the connection's counters.
func (c *Conn) Stats() ConnStats { return ConnStats(c.session.Stats()) }

// DeviceStats counts the work of an endpoint's completion queues.
type DeviceStats struct {
	Polls       uint64 // that found completions
	Completions uint64
	Events      uint64 // from completion channels
	EmptyEvents uint64 // after which the queue had nothing
	AckCalls    uint64 // that acknowledged events
	Arms        uint64
	Parks       uint64 // waits that polling did not end
	// PoolMisses counts the buffers that were not pinned, or on SHM could not be lent, because the pool was at its limit.
	PoolMisses uint64
	// CCalls counts the calls into libibverbs on the data path.
	CCalls uint64
	// CompletionErrors counts failed completions, by the text of their status, as ibv.Status prints it. Those texts do not change.
	CompletionErrors map[string]uint64
}

// Stats is a snapshot of an endpoint. Its counters include connections and devices that have
// since been closed.
type Stats struct {
	ConnStats
	DeviceStats
	Wakeups uint64 // of the reactors

	// Conns is how many connections are open on each transport.
	Conns            map[Transport]int
	ConnsOpened      uint64
	ConnsFailed      uint64
	HandshakesFailed uint64

	// Rails has each local port that a connection has used or tried, in the order of their names.
	Rails []RailStats

	// MappedBytes is the pools' memory, which lies outside the Go heap and GOMEMLIMIT.
	MappedBytes int64
	// RegisteredBytes includes the user's regions. It is pinned on RDMA devices only.
	RegisteredBytes int64
	// BuffersInUse counts those of the pools that the user, a request or an unread message holds.
	BuffersInUse int
}

// Stats takes a snapshot of the endpoint. Its cost grows with the number of connections.
func (ep *Endpoint) Stats() Stats {
	stats := ep.registry.stats()
	counters, usage := ep.rc.Stats()
	for _, s := range ep.shards {
		for _, native := range s.natives() {
			native.AddStats(&counters, &usage)
		}
		stats.Wakeups += s.native.Reactor.Wakeups()
	}
	stats.DeviceStats, stats.MappedBytes, stats.RegisteredBytes = DeviceStats(counters), usage.Mapped, usage.Registered
	stats.BuffersInUse = max(stats.BuffersInUse+usage.Blocks, 0)
	return stats
}

func (ep *Endpoint) connFailed(id *identity, cause error) {
	ep.registry.count(&ep.registry.failed)
	ep.settings.Logger.Warn("verbena: connection failed", "local", id.local, "remote", id.remote, "error", cause)
}

func (ep *Endpoint) handshakeFailed(remote net.Addr, cause error) {
	ep.registry.count(&ep.registry.handshakesFailed)
	ep.settings.Logger.Warn("verbena: handshake failed", "remote", remote, "error", cause)
}
