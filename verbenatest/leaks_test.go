//go:build linux

package verbenatest_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/cq"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func leaksOf(test func(t testing.TB)) string {
	return record(func(t testing.TB) {
		verbenatest.CheckLeaks(t)
		test(t)
	}).log.String()
}

func forgetfulAlloc(t *testing.T, c *channel.Conn) buffer.Buffer {
	b, err := c.Alloc(t.Context(), 8)
	require.NoError(t, err)
	t.Cleanup(b.Release)
	return b
}

func TestALeakedBufferIsReportedWithItsOrigin(t *testing.T) {
	client, _ := verbenatest.Pair(t, nil)
	forgetfulAlloc(t, client)
	require.Empty(t, leaksOf(func(testing.TB) {}), "what was made before the check is not its business")

	report := leaksOf(func(testing.TB) { forgetfulAlloc(t, client) })
	require.Regexp(t, `(?s)^verbenatest: leaked buffer, made at.*forgetfulAlloc\s+\S*leaks_test.go:\d+`, report)
}

func TestManyLeaksAreCountedAndNotAllListed(t *testing.T) {
	report := leaksOf(func(inner testing.TB) {
		client, _ := verbenatest.Pair(inner, nil)
		for range 25 {
			forgetfulAlloc(t, client)
		}
	})
	require.Equal(t, 10, strings.Count(report, "leaked buffer"))
	require.Contains(t, report, "leaked 15 more")
}

func TestAFutureThatNobodyConsumedIsReported(t *testing.T) {
	client, server := verbenatest.Pair(t, nil)
	grant, err := server.Grant(t.Context(), forgetfulAlloc(t, server), channel.AllowRead)
	require.NoError(t, err)
	remote, err := client.OpenGrant(t.Context(), grant.Token())
	require.NoError(t, err)
	local := forgetfulAlloc(t, client)

	var future cq.Future
	report := leaksOf(func(testing.TB) { future, err = client.ReadRemote(t.Context(), local, remote) })
	require.NoError(t, err)
	future.Discard()
	require.Contains(t, report, "leaked future")
}

func TestAnOpenEndpointIsReportedByItsGoroutinesAndVerbsObjects(t *testing.T) {
	report := leaksOf(func(testing.TB) { verbenatest.Pair(t, nil) })
	require.Contains(t, report, "unexpected goroutines")
	require.Contains(t, report, "leaked completion queue")
	report = leaksOf(func(testing.TB) { verbenatest.Pair(t, new(verbenatest.Faults).Apply(nil)) })
	require.Contains(t, report, "leaked device context")
	require.Contains(t, report, "leaked completion queue")
}
