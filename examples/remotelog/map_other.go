//go:build !linux

package main

import "errors"

func mapFile(string, int) (data []byte, unmap func() error, err error) {
	return nil, nil, errors.ErrUnsupported
}
