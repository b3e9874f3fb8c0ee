//go:build linux

package faulttest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/internal/noise"
)

const (
	// mixVariable makes the test binary the far end of mixes, and an echo server for streams, in the second guest.
	mixVariable                   = "VERBENA_TEST_MIX"
	mixAddress, mixStreamsAddress = "192.0.2.2:7472", "192.0.2.2:7473"

	// mixPeerTimeout sets how soon a silent rail is given up, and how soon it is tried again.
	mixPeerTimeout = 8 * time.Second
)

// mixConfig fixes the credit window, so that a round of traffic does not queue behind megabytes of messages.
func mixConfig() *channel.Config {
	return &channel.Config{Transport: channel.RDMA, PeerTimeout: mixPeerTimeout, Window: 256 << 10}
}

// mapWeights returns a read-only mapping with the contents that readWeights expects.
func mapWeights() ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, weightPieces*weightsSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON)
	if err != nil {
		return nil, err
	}
	for piece := range weightPieces {
		noise.Fill(memory[piece*weightsSize:][:weightsSize], piece)
	}
	return memory, unix.Mprotect(memory, unix.PROT_READ)
}

// runMixServer serves until it is killed. It prints its failures, which the client sees as aborted connections.
func runMixServer() error {
	ep, err := channel.Open(mixConfig())
	if err != nil {
		return err
	}
	memory, err := mapWeights()
	if err != nil {
		return err
	}
	region, err := ep.RegisterReadOnly(memory)
	if err != nil {
		return err
	}
	weights, err := region.Buffer(0, len(memory))
	if err != nil {
		return err
	}
	streams, err := ep.ListenStream(mixStreamsAddress)
	if err != nil {
		return err
	}
	go echoStreams(streams)
	ln, err := ep.Listen(mixAddress)
	if err != nil {
		return err
	}
	for {
		c, err := ln.Accept(context.Background())
		if err != nil {
			return err
		}
		go func() {
			if err := serveMix(c, weights); err != nil {
				fmt.Fprintln(os.Stderr, err, c.Choice())
				c.Abort()
			}
		}()
	}
}

func echoStreams(ln net.Listener) {
	for {
		stream, err := ln.Accept()
		if err != nil {
			return
		}
		go func() {
			defer stream.Close()
			_, _ = io.Copy(stream, stream) // the client misses its echo
		}()
	}
}

// serveMix follows the recipe in the first message until the client is done.
func serveMix(c *channel.Conn, weights buffer.Buffer) (err error) {
	first, err := c.Recv(context.Background())
	if err != nil {
		return err
	}
	var r recipe
	err = json.Unmarshal(first.Bytes(), &r)
	if first.Release(); err != nil {
		return err
	}
	m, err := newMix(context.Background(), c, r, weights)
	defer func() { err = errors.Join(err, m.close()) }()
	if err != nil {
		return err
	}
	m.start()
	if err := m.awaitPeer(); err != nil {
		return err
	}
	return m.finish()
}
