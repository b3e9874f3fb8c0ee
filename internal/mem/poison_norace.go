//go:build !race

package mem

func poison([]byte) {}
