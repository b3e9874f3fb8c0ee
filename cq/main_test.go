//go:build linux

//verbena:rdma

package cq_test

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/panjf2000/ants/v2"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
)

func TestMain(m *testing.M) {
	// Importing ants starts a default pool.
	if err := ants.ReleaseTimeout(verbstest.Patience); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	goleak.VerifyTestMain(m)
}

type host = verbstest.Host

// eventually waits for something that only a counter shows.
func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, verbstest.Patience, 50*time.Microsecond)
}
