//go:build linux

// Kvcache is a store of pages and of a weights file, and a client that tries both.
//
//	go run ./examples/kvcache -listen 127.0.0.1:7471 -weights model.bin
//	go run ./examples/kvcache -dial 127.0.0.1:7471
//
// With neither address it runs both, in one process.
//
// The client grants its cache, and names pages of it in each request. The store moves them all with
// one block list, whose notice is the reply. The client reads the weights by itself, from a
// read-only mapping. The store evicts nothing, and trusts whoever can reach its address.
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

const (
	pageSize   = 16 << 10
	storePages = 256
	done       = "done" // any other reply is an error
)

// A request moves Pages[i] of the client's cache to or from the page named Keys[i].
type request struct {
	Put   bool
	Keys  []string
	Pages []int
}

type store struct {
	arena, weights buffer.Buffer

	mu    sync.Mutex // held through a transfer, so that no get sees half of a put
	slots map[string]int
	used  int
}

func (s *store) serve(ctx context.Context, c *channel.Conn) error {
	cache, err := swapGrants(ctx, c, s.weights, channel.AllowRead)
	for err == nil {
		var m buffer.Buffer
		if m, err = c.Recv(ctx); err != nil {
			break
		}
		var r request
		err = json.Unmarshal(m.Bytes(), &r)
		m.Release()
		if err == nil {
			err = s.move(ctx, c, cache, r)
		}
		if err != nil {
			err = c.SendBytes(ctx, []byte(err.Error()))
		}
	}
	return err
}

// move replies only if it succeeds. A put takes new slots, so one that fails spoils no page.
func (s *store) move(ctx context.Context, c *channel.Conn, cache channel.Remote, r request) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	slots := make([]int, len(r.Keys))
	for i, key := range r.Keys {
		var found bool
		if r.Put {
			slots[i] = s.used + i // beyond the arena, the whole list is refused
		} else if slots[i], found = s.slots[key]; !found {
			return fmt.Errorf("no page is named %q", key)
		}
	}
	var list channel.BlockList
	list.AddPages(pageSize, channel.Pages{Indices: slots}, channel.Pages{Indices: r.Pages})
	start := c.WriteBlocks
	if r.Put {
		start = c.ReadBlocks
	}
	transfer, err := start(ctx, s.arena, cache, &list, []byte(done))
	if err == nil {
		err = transfer.Finish(ctx)
	}
	if err != nil || !r.Put {
		return err
	}
	for i, key := range r.Keys {
		s.slots[key] = slots[i]
	}
	s.used += len(slots)
	return nil
}

// call returns when the pages have moved.
func call(ctx context.Context, c *channel.Conn, r request) error {
	text, err := json.Marshal(r)
	if err == nil {
		err = c.SendBytes(ctx, text)
	}
	if err != nil {
		return err
	}
	reply, err := c.Recv(ctx)
	if err != nil {
		return err
	}
	defer reply.Release()
	if string(reply.Bytes()) != done {
		return fmt.Errorf("the store: %s", reply.Bytes())
	}
	return nil
}

// swapGrants opens b to the peer, and returns what the peer has opened in turn.
func swapGrants(ctx context.Context, c *channel.Conn, b buffer.Buffer, rights channel.Rights) (channel.Remote, error) {
	if _, err := c.SendGrant(ctx, b, rights); err != nil {
		return channel.Remote{}, err
	}
	return c.RecvGrant(ctx)
}

// whole gives all of a region that has just been registered.
func whole(region *buffer.Region, err error) (buffer.Buffer, error) {
	if err != nil {
		return buffer.Buffer{}, err
	}
	return region.Buffer(0, len(region.Bytes()))
}

// serve runs a store until ctx ends or the listener is closed.
func serve(ctx context.Context, ep *channel.Endpoint, ln *channel.Listener, weights []byte) (err error) {
	s := &store{slots: map[string]int{}}
	if s.arena, err = whole(ep.Register(make([]byte, storePages*pageSize))); err != nil {
		return err
	}
	defer s.arena.Release()
	if s.weights, err = whole(ep.RegisterReadOnly(weights)); err != nil {
		return err
	}
	defer s.weights.Release()
	var clients sync.WaitGroup
	defer clients.Wait()
	for {
		c, err := ln.Accept(ctx)
		if err != nil {
			return err
		}
		clients.Go(func() {
			defer c.Close()
			_ = s.serve(ctx, c) // it ends with the connection
		})
	}
}

// try puts three pages, gets them back into others, and reads the weights.
func try(ctx context.Context, ep *channel.Endpoint, address string, out io.Writer) error {
	c, err := ep.Dial(ctx, address)
	if err != nil {
		return err
	}
	defer c.Close()
	cache, err := whole(ep.Register(make([]byte, 6*pageSize)))
	if err != nil {
		return err
	}
	defer cache.Release()
	remote, err := swapGrants(ctx, c, cache, channel.AllowRead|channel.AllowWrite)
	if err != nil {
		return err
	}

	sent, got := cache.Bytes()[:3*pageSize], cache.Bytes()[3*pageSize:]
	rand.Read(sent)
	if err := call(ctx, c, request{Put: true, Keys: []string{"c", "a", "b"}, Pages: []int{2, 0, 1}}); err != nil {
		return err
	}
	if err := call(ctx, c, request{Keys: []string{"b", "c", "a"}, Pages: []int{4, 5, 3}}); err != nil {
		return err
	}
	fmt.Fprintf(out, "pages came back equal over %s: %t\n", c.Transport(), bytes.Equal(sent, got))

	weights, err := whole(ep.Register(make([]byte, remote.Len())))
	if err != nil {
		return err
	}
	defer weights.Release()
	var all channel.BlockList
	all.Add(0, 0, remote.Len())
	transfer, err := c.ReadBlocks(ctx, weights, remote, &all, nil)
	if err == nil {
		err = transfer.Finish(ctx)
	}
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(out, "weights: %d bytes, SHA-256 %x\n", weights.Len(), sha256.Sum256(weights.Bytes()))
	return err
}

func mapFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	data, err := syscall.Mmap(int(file.Fd()), 0, int(info.Size()), syscall.PROT_READ, syscall.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map the %d bytes of %s: %w", info.Size(), path, err)
	}
	return data, nil
}

func run(ctx context.Context, listen, dial, path string, out io.Writer) error {
	ep, err := channel.Open(nil)
	if err != nil {
		return err
	}
	defer ep.Close()
	if dial != "" {
		return try(ctx, ep, dial, out)
	}
	weights, err := mapFile(path) // for the life of the process
	if err != nil {
		return err
	}
	both := listen == ""
	if both {
		listen = "127.0.0.1:0"
	}
	ln, err := ep.Listen(listen)
	if err != nil {
		return err
	}
	if !both {
		fmt.Fprintln(out, "listening on", ln.Addr())
		return serve(ctx, ep, ln, weights)
	}
	ctx, stop := context.WithCancelCause(ctx)
	var server sync.WaitGroup
	defer server.Wait()
	defer stop(nil)
	server.Go(func() { stop(serve(ctx, ep, ln, weights)) })
	if err := try(ctx, ep, ln.Addr().String(), out); ctx.Err() == nil {
		return err
	}
	return context.Cause(ctx)
}

func main() {
	listen := flag.String("listen", "", "serve at this `address`")
	dial := flag.String("dial", "", "try the store at this `address`")
	weights := flag.String("weights", "/proc/self/exe", "the `file` to serve as weights")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *listen, *dial, *weights, os.Stdout)
	stop()
	if err != nil && !errors.Is(err, context.Canceled) {
		fmt.Fprintln(os.Stderr, "kvcache:", err)
		os.Exit(1)
	}
}
