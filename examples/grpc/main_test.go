//go:build linux

//verbena:rdma

package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/rpc/rpctest"
	"github.com/verbena-rdma/verbena/verbenatest"
)

func TestMain(m *testing.M) {
	rpctest.StopDefaultPool()
	goleak.VerifyTestMain(m)
}

func TestDataCrossesIntactBothWays(t *testing.T) {
	size := int64(4 << 20)
	if os.Getenv("VERBENA_TEST_LONG") == "1" {
		size = 256 << 20
	}
	for _, transport := range verbenatest.Transports() {
		t.Run(string(transport), func(t *testing.T) {
			verbenatest.CheckLeaks(t)
			t.Setenv("VERBENA_TRANSPORT", string(transport))
			var out strings.Builder
			require.NoError(t, run(t.Context(), size, &out))
			require.Regexp(t, fmt.Sprintf(`^unary over %s: hello\nstream: %d bytes each way`, transport, size), out.String())
		})
	}
}
