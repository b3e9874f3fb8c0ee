package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"sync"
)

// period is that of the bytes of a download. It is prime, so that a misplaced page or frame shows.
const period = 251

var pattern = sync.OnceValue(func() []byte {
	b := make([]byte, period+mib)
	for i := range b {
		b[i] = byte(i % period)
	}
	return b
})

// content gives n bytes of a download, at most 1 MiB, from an offset. They must not be changed.
func content(offset, n int) []byte { return pattern()[offset%period:][:n] }

// writeContent writes a download to a temporary file, which the caller must remove.
func writeContent(size int) (name string, err error) {
	file, err := os.CreateTemp("", "verbena-download")
	if err != nil {
		return "", err
	}
	for offset := 0; offset < size && err == nil; offset += mib {
		_, err = file.Write(content(offset, min(size-offset, mib)))
	}
	if err = errors.Join(err, file.Close()); err != nil {
		return "", errors.Join(err, os.Remove(file.Name()))
	}
	return file.Name(), nil
}

// A contentChecker accepts only the bytes of a download, in order, in pieces of at most 1 MiB.
type contentChecker struct{ offset int }

func (c *contentChecker) Write(piece []byte) (int, error) {
	if !bytes.Equal(piece, content(c.offset, len(piece))) {
		return 0, fmt.Errorf("the download is wrong in the %d bytes from offset %d", len(piece), c.offset)
	}
	c.offset += len(piece)
	return len(piece), nil
}
