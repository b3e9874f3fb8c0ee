//go:build !linux

package main

import "os"

func hasTermios(*os.File) bool { return false }

func memlockLimit() (limit uint64, limited bool) { return 0, false }
