//go:build !cgo

package diagnose

const haveCgo = false
