//go:build linux && !amd64

package soft

func copyBulk(dst, src []byte) int { return copy(dst, src) }
