//go:build !race

package mem

func poison(*Block) {}
