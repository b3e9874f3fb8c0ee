package vgrpc

import (
	"context"
	"errors"
	"net"
	"slices"
	"time"
)

// A name is looked up again after longestLookupPause, or sooner if one of its servers is down. That pause
// doubles while the answer stays the same.
const (
	firstLookupPause   = time.Second
	longestLookupPause = 30 * time.Second
)

// discover tells found where a target's servers are, and again whenever that may have changed, until ctx
// ends. A name that cannot be looked up keeps its last servers.
func discover(ctx context.Context, t target, resolver *net.Resolver, doubt <-chan struct{}, found func([]location, error)) {
	known := make([][]location, len(t.addresses))
	for pause := firstLookupPause; ; pause = min(2*pause, longestLookupPause) {
		var failures error
		for i, address := range t.addresses {
			locations, err := t.resolve(ctx, resolver, address)
			if err != nil {
				failures = errors.Join(failures, err)
				continue
			}
			if len(locations) != len(known[i]) || slices.ContainsFunc(locations, func(l location) bool { return !slices.Contains(known[i], l) }) {
				known[i], pause = locations, firstLookupPause
			}
		}
		found(slices.Concat(known...), failures)
		if !slices.ContainsFunc(t.addresses, t.isName) || !sleep(ctx, pause, nil) {
			return
		}
		if failures == nil && !sleep(ctx, longestLookupPause-pause, doubt) {
			return
		}
	}
}

// sleep reports false if ctx has ended.
func sleep(ctx context.Context, duration time.Duration, wake <-chan struct{}) bool {
	select {
	case <-time.After(duration):
	case <-wake:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
