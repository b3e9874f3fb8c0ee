package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
)

// The file starts with the tail, which is the number of bytes of records after it. A record is its
// length and its payload. Numbers are in the byte order of the hosts.
const (
	tailSize   = 8
	lengthSize = 4
	maxPayload = 1 << 20
)

// readLog reads the tail first, so it also works while a writer appends.
func readLog(path string) (records [][]byte, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var tail int64
	if err := binary.Read(file, binary.NativeEndian, &tail); err != nil {
		return nil, fmt.Errorf("read the tail of %s: %w", path, err)
	}
	data, err := io.ReadAll(io.LimitReader(file, tail))
	if err != nil {
		return nil, err
	}
	if int64(len(data)) != tail {
		return nil, fmt.Errorf("%s is no log: its tail of %d is beyond its end", path, uint64(tail))
	}
	for len(data) > 0 {
		if len(data) < lengthSize || int(binary.NativeEndian.Uint32(data)) > len(data)-lengthSize {
			return records, fmt.Errorf("record %d of %s is torn", len(records), path)
		}
		end := lengthSize + int(binary.NativeEndian.Uint32(data))
		records, data = append(records, data[lengthSize:end]), data[end:]
	}
	return records, nil
}
