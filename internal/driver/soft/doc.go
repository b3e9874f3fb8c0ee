// Package soft is the built-in device: verbs in pure Go, over shared memory or a stream socket.
package soft
