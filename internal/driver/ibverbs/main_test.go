//go:build linux && cgo

//verbena:rdma
//verbena:rdma:asan Conformance
//verbena:rdma:cgocheck Conformance
//verbena:rdma:core65 Conformance|Declarations|Capabilities
//verbena:rdma:kernel61 Conformance|Capabilities

package ibverbs

import (
	"os"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func needRDMA(t *testing.T) {
	t.Helper()
	if os.Getenv("VERBENA_TEST_RDMA") != "1" {
		t.Skip("needs VERBENA_TEST_RDMA=1")
	}
}
