//go:build !(linux && amd64)

package main

import "log"

func main() { log.Fatal("lockstep needs Linux on x86-64") }
