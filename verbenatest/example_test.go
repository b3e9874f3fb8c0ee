//go:build linux

package verbenatest_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/verbenatest"
)

// runTest does for an example what go test does for a test, and prints the first line of a failure.
func runTest(test func(t testing.TB)) {
	line, _, _ := strings.Cut(record(test).log.String(), "\n")
	fmt.Println(line)
}

func ExamplePair() {
	runTest(func(t testing.TB) {
		client, server := verbenatest.Pair(t, &channel.Config{Transport: channel.SHM})

		if err := client.SendBytes(t.Context(), []byte("hello")); err != nil {
			t.Fatalf("send: %v", err)
		}
		m, err := server.Recv(t.Context())
		if err != nil {
			t.Fatalf("receive: %v", err)
		}
		defer m.Release()
		fmt.Printf("%s over %s\n", m.Bytes(), server.Transport())
	})
	// Output: hello over shm
}

func ExampleCheckLeaks() {
	runTest(func(t testing.TB) {
		verbenatest.CheckLeaks(t)
		client, _ := verbenatest.Pair(t, nil)

		_, _ = client.Alloc(t.Context(), 64) // neither sent nor released
	})
	// Output: verbenatest: leaked buffer, made at
}

func ExampleFaults() {
	runTest(func(t testing.TB) {
		var faults verbenatest.Faults
		faulty := verbenatest.Open(t, faults.Apply(nil))
		client, _ := verbenatest.Connect(t, faulty, verbenatest.Open(t, nil))

		faults.PortDown()
		_, err := client.Recv(t.Context())
		if event, ok := errors.AsType[*device.EventError](err); ok {
			fmt.Println("port down:", event.Type == device.EventPortError)
		}
	})
	// Output: port down: true
}
