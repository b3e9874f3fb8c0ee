package rpctest_test

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/rpc/rpctest"
)

func TestMain(m *testing.M) {
	if goleak.Find() == nil {
		fmt.Println("importing ants starts no goroutine, so there is nothing to test")
		os.Exit(1)
	}
	rpctest.StopDefaultPool()
	goleak.VerifyTestMain(m)
}

func TestALeakCheckStillSeesAServerThatWasNotClosed(t *testing.T) {
	rpctest.StopDefaultPool()
	goleak.VerifyNone(t)
	server, err := rpc.NewServer(nil)
	require.NoError(t, err)
	require.ErrorContains(t, goleak.Find(), "ants")
	require.NoError(t, server.Close())
	goleak.VerifyNone(t)
}

func ExampleStopDefaultPool() {
	testMain := func(m *testing.M) {
		rpctest.StopDefaultPool()
		goleak.VerifyTestMain(m)
	}
	_ = testMain // name it TestMain, at the top level
}
