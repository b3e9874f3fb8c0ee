//go:build race

package race

import "sync/atomic"

// ordering is written by every sender, and read by every receiver.
var ordering atomic.Uint32

// Sending is called before bytes leave.
func Sending() { ordering.Add(1) }

// Received is called after bytes have arrived.
func Received() { ordering.Load() }
