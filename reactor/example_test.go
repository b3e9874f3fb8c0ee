//go:build linux

package reactor_test

import (
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/reactor"
)

func ExampleReactor_Watch() {
	var pipe [2]int
	if err := syscall.Pipe2(pipe[:], syscall.O_NONBLOCK|syscall.O_CLOEXEC); err != nil {
		panic(err)
	}
	defer syscall.Close(pipe[0])
	defer syscall.Close(pipe[1])
	r, err := reactor.New()
	if err != nil {
		panic(err)
	}
	defer r.Close()

	heard := make(chan string, 1)
	source, err := r.Watch(pipe[0], func() (more bool) {
		var data [64]byte
		if n, _ := syscall.Read(pipe[0], data[:]); n > 0 {
			heard <- string(data[:n])
		}
		return false
	})
	if err != nil {
		panic(err)
	}
	defer source.Close()

	if _, err := syscall.Write(pipe[1], []byte("hello")); err != nil {
		panic(err)
	}
	fmt.Println(<-heard)
	// Output: hello
}
