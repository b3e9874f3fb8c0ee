// Package verbenatest helps to test services that are built on Verbena, with no RDMA hardware.
//
//	func TestEcho(t *testing.T) {
//		verbenatest.CheckLeaks(t)
//		client, server := verbenatest.Pair(t, nil)
//		...
//	}
//
// [Pair] and [StreamPair] connect two endpoints over loopback, and [Transports] lists what they can
// run on. [CheckLeaks] fails a test that leaves something behind. [Faults] makes the device under
// an endpoint misbehave, on demand or at random, or play a [Family] of NICs.
//
// Two environment variables apply: VERBENA_TEST_RDMA=1 adds the real device to Transports, and
// VERBENA_TEST_SEED sets the [Seed].
package verbenatest
