package rpc_test

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/rpc/rpctest"
)

func TestMain(m *testing.M) {
	rpctest.StopDefaultPool()
	goleak.VerifyTestMain(m)
}
