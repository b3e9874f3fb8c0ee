//go:build linux

//verbena:rdma

package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEcho(t *testing.T) {
	transports := []string{"shm", "tcp"}
	if os.Getenv("VERBENA_TEST_RDMA") == "1" {
		transports = append(transports, "rdma")
	}
	for _, transport := range transports {
		t.Setenv("VERBENA_TRANSPORT", transport)
		var out strings.Builder
		require.NoError(t, run(t.Context(), "", "", "good day", &out))
		require.Equal(t, "good day (over "+transport+")\n", out.String())
	}
}
