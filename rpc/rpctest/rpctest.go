// Package rpctest lets a goroutine leak check pass in a program that imports package rpc.
//
// Package rpc imports ants, which starts two goroutines for a default pool that rpc does not use.
// Ignoring them by name would also hide a server that was never closed, so stop them:
//
//	func TestMain(m *testing.M) {
//		rpctest.StopDefaultPool()
//		goleak.VerifyTestMain(m)
//	}
package rpctest

import (
	"sync"
	"time"

	"github.com/panjf2000/ants/v2"
)

var stop = sync.OnceFunc(func() {
	// It fails if the pool was stopped already, or if a task does not end, which the check reports.
	_ = ants.ReleaseTimeout(10 * time.Second)
})

// StopDefaultPool releases ants' default pool, and waits for its goroutines. Servers have pools of
// their own and go on working, but ants.Submit fails afterwards. It is safe to call twice.
func StopDefaultPool() { stop() }
