//go:build linux && amd64

package main

// A clientRequest is an order to callgrind, numbered as in its header.
type clientRequest uint64

const (
	dumpStats            clientRequest = 0x43540000
	zeroStats            clientRequest = 0x43540001
	startInstrumentation clientRequest = 0x43540004
)

// tellCallgrind does nothing outside callgrind.
func tellCallgrind(request clientRequest)
