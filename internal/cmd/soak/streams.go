package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/channel"
)

// serveStream reads the client's number, and echoes the rest.
func serveStream(c net.Conn) (peer int, err error) {
	var worker uint32
	if err = binary.Read(c, binary.LittleEndian, &worker); err == nil {
		_, err = io.Copy(c, c)
	}
	return int(worker), err
}

// tradeBytes checks that a stream's bytes come back, and no more.
func (s *session) tradeBytes() error {
	c, err := dial(s, func() (net.Conn, error) { return s.ep.DialStream(context.Background(), s.peer.Streams) })
	if err != nil {
		return err
	}
	start, random := s.random.IntN(1<<20), fork(s.random)
	var reader sync.WaitGroup
	var readTo int
	var readErr error
	reader.Go(func() {
		if readTo, readErr = s.checkBytes(c, random, start); readErr != nil {
			_ = c.Close() // which stops the writer
		}
	})
	writtenTo, err := s.writeBytes(c, start)
	reader.Wait()
	if err = errors.Join(err, readErr); err == nil && readTo != writtenTo {
		err = fmt.Errorf("%w: %d bytes came back of %d", errCorrupt, readTo-start, writtenTo-start)
	}
	return errors.Join(err, c.Close())
}

func (s *session) writeBytes(c net.Conn, offset int) (end int, err error) {
	err = binary.Write(c, binary.LittleEndian, uint32(s.Worker))
	for first := true; err == nil && (first || s.goesOn()); first = false {
		data := make([]byte, s.size())
		s.pace(len(data))
		fill(data, offset)
		offset += len(data)
		_, err = c.Write(data)
	}
	return offset, errors.Join(err, c.(*channel.Stream).CloseWrite())
}

func (s *session) checkBytes(c net.Conn, random *rand.Rand, offset int) (end int, err error) {
	got, want := make([]byte, 100_000), make([]byte, 100_000)
	for {
		var deadline time.Time
		if random.IntN(16) == 0 {
			deadline = time.Now().Add(time.Duration(random.IntN(200_000)))
		}
		if err := c.SetReadDeadline(deadline); err != nil {
			return offset, err
		}
		n, err := c.Read(got[:1+random.IntN(len(got))])
		if fill(want[:n], offset); !bytes.Equal(got[:n], want[:n]) {
			return offset, fmt.Errorf("%w: in the %d bytes of a stream from offset %d", errCorrupt, n, offset)
		}
		offset += n
		switch {
		case err == nil:
			s.progress(counts{Bytes: int64(n)})
		case errors.Is(err, io.EOF):
			return offset, nil
		case !deadline.IsZero() && errors.Is(err, os.ErrDeadlineExceeded):
			s.count(counts{Cancellations: 1})
		default:
			return offset, err
		}
	}
}
