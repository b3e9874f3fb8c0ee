//go:build linux

package device_test

import (
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena/device"
)

func ExampleOpen() {
	// With nil in place of the Config, Open prefers a real device.
	dev, err := device.Open(&device.Config{Name: device.Soft})
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()

	port, err := dev.Port(1)
	fmt.Println(dev.Info().Name, port.State, port.MTU, err)
	fmt.Println("atomics:", dev.Info().Capabilities.Has(device.Atomics))
	// Output:
	// soft0 active 4096 <nil>
	// atomics: true
}

func ExampleDevice_Events() {
	dev, err := device.Open(nil)
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()

	go func() {
		for event := range dev.Events() {
			if event.Type == device.EventPortError {
				log.Printf("port %d of %s is down", event.Port, dev.Info().Name)
			}
		}
	}()
}
