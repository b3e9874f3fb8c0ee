//verbena:rdma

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
