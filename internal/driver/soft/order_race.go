//go:build linux && race

package soft

import "sync/atomic"

// The race detector sees no order in mapped memory or raw system calls. Without this word, which
// every sender writes and every receiver reads, it would report what a message orders as a race.
var ordering atomic.Uint32

func beforeSending() { ordering.Add(1) }

func afterReceiving() { ordering.Load() }
