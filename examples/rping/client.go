package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/cm"
)

// ping has the server read each text from source and write it back to sink.
func ping(ctx context.Context, m *cm.Manager, o options) error {
	c, err := m.Resolve(ctx, o.address)
	if err != nil {
		return err
	}
	l, err := newLink(c, 2*o.size, buffer.RemoteRead|buffer.RemoteWrite)
	if err != nil {
		return err
	}
	defer l.close()
	if err := l.Connect(ctx, nil); err != nil {
		return err
	}
	source, sink, remote := l.data.Bytes()[:o.size], l.data.Bytes()[o.size:], l.region.Remote()
	for n := 0; o.count == 0 || n < o.count; n++ {
		fill(source, n)
		for _, offset := range []int{0, o.size} {
			err := l.send(notice{remote.Addr() + uint64(offset), remote.Key(), uint32(o.size)})
			if err == nil {
				_, err = l.receive(ctx)
			}
			if err != nil {
				return fmt.Errorf("ping %d: %w", n, cmp.Or(l.Err(), err))
			}
		}
		if o.validate && !bytes.Equal(source, sink) {
			return fmt.Errorf("ping %d: data mismatch", n)
		}
		o.verbose.Printf("ping data: %s", text(sink))
	}
	return l.Disconnect(ctx)
}

// fill writes the text of ping n: a heading, characters that count from 'A' to 'z', and a NUL.
func fill(data []byte, n int) {
	heading := copy(data, fmt.Sprintf("rdma-ping-%d: ", n))
	for i := range data[heading:] {
		data[heading+i] = 'A' + byte((n+i)%('z'-'A'+1))
	}
	data[len(data)-1] = 0
}

func text(data []byte) []byte {
	before, _, _ := bytes.Cut(data, []byte{0})
	return before
}
