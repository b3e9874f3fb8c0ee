//go:build !linux

package mem

import "errors"

func mapAnonymous(int, Node) (data, mapping []byte, err error) {
	return nil, nil, errors.ErrUnsupported
}

func unmap([]byte) error { return errors.ErrUnsupported }

// MemlockLimit reports no limit.
func MemlockLimit() (limit uint64, ok bool) { return 0, false }
