package channel

import "time"

// maxTick is the longest that idle memory waits for the janitor.
const maxTick = 2 * time.Second

// maintain is the janitor. It has heartbeats sent, silent peers given up, and idle memory freed.
func (ep *Endpoint) maintain() {
	timeout := ep.settings.PeerTimeout
	ticks := max(8, (timeout+maxTick-1)/maxTick)
	limit := int(ticks)
	ticker := time.NewTicker((timeout + ticks - 1) / ticks)
	defer ticker.Stop()
	for {
		select {
		case <-ep.closing:
			return
		case <-ticker.C:
		}
		for _, s := range ep.shards {
			s.catchUp()
		}
		for _, m := range ep.registry.list() {
			m.tick(limit, timeout)
		}
		for _, s := range ep.shards {
			s.tidy()
		}
	}
}
