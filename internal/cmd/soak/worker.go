package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime/pprof"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/channel"
)

const (
	// clients is how many connections a worker has dialled at any time.
	clients = 4
	// rateUnit is the size that counts as one more message against the rate.
	rateUnit = 16 << 10
)

// errCorrupt is a failure that no death of a peer excuses.
var errCorrupt = errors.New("wrong data")

// A worker serves its peers, and dials them, itself included.
type worker struct {
	options
	ep      *channel.Endpoint
	self    peer
	peers   atomic.Pointer[[]peer]
	running atomic.Bool
	clients sync.WaitGroup
	random  *rand.Rand // seeds the clients
	rested  *usage     // the first measurement
	nics    nics

	mu       sync.Mutex
	reports  *json.Encoder
	counts   counts
	nextSend time.Time
}

func runWorker(settings string) error {
	w := &worker{reports: json.NewEncoder(os.Stdout)}
	if err := json.Unmarshal([]byte(settings), &w.options); err != nil {
		return err
	}
	w.random = rand.New(rand.NewPCG(w.Seed, uint64(w.Worker)))
	if err := w.listen(); err != nil {
		return err
	}
	for commands := json.NewDecoder(os.Stdin); ; {
		var c command
		r := report{Self: w.self}
		err := commands.Decode(&c)
		switch c.Verb {
		case verbMeet:
			w.nics.apply(w.Worker, c)
			w.meet(c.Peers)
		case verbHold:
			r.Survives, err = w.nics.hold(w.Worker, c.Faults, w.Stall)
		case verbPause:
			w.running.Store(false)
			w.clients.Wait()
		case verbMeasure:
			r.Usage, err = w.checkGrowth()
		case verbExit:
			err = w.ep.Close()
		}
		if err != nil {
			return fmt.Errorf("process %d: %w", w.Worker, err)
		}
		if w.report(r); c.Verb == verbExit {
			return nil
		}
	}
}

func (w *worker) listen() (err error) {
	// Unlike peers exercise more than like ones.
	config := &channel.Config{Transport: w.Transport, Reactors: 1 + w.Worker%2}
	if w.Worker%3 == 0 {
		config.Window, config.MaxPinned, config.Spin = 16<<10, 4<<20, channel.NoSpin
	}
	if w.NICs > 0 {
		w.nics.play(w.NICs, w.Worker, config)
	}
	if w.ep, err = channel.Open(config); err != nil {
		return err
	}
	messages, err := w.ep.Listen("127.0.0.1:0")
	if err != nil {
		return err
	}
	streams, err := w.ep.ListenStream("127.0.0.1:0")
	if err != nil {
		return err
	}
	calls, err := w.ep.Listen("127.0.0.1:0")
	if err != nil {
		return err
	}
	server, err := newEchoServer()
	if err != nil {
		return err
	}
	go func() {
		if err := server.Serve(calls); !errors.Is(err, net.ErrClosed) {
			w.die(err)
		}
	}()
	w.self = peer{w.Worker, messages.Addr().String(), streams.Addr().String(), calls.Addr().String()}
	go acceptAll(w, func() (*channel.Conn, error) { return messages.Accept(context.Background()) }, serveMessages)
	go acceptAll(w, streams.Accept, serveStream)
	return nil
}

func acceptAll[C io.Closer](w *worker, accept func() (C, error), serve func(C) (peer int, err error)) {
	for {
		c, err := accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			w.die(err)
		}
		go func() {
			peer, err := serve(c)
			if errors.Is(err, io.EOF) || errors.Is(err, syscall.EPIPE) { // a client may close at any time
				err = nil
			}
			w.judge(peer, errors.Join(err, c.Close()))
		}()
	}
}

func (w *worker) report(r report) {
	w.mu.Lock()
	defer w.mu.Unlock()
	r.Counts = w.counts
	r.Counts.Failovers = int64(w.ep.Stats().Failovers)
	if err := w.reports.Encode(r); err != nil {
		w.die(err)
	}
}

func (w *worker) judge(peer int, err error) {
	if errors.Is(err, errCorrupt) {
		w.die(err)
	} else if err != nil {
		w.report(report{Loss: &loss{peer, err.Error()}})
	}
}

func (w *worker) die(err error) {
	fmt.Fprintf(os.Stderr, "soak: process %d: %v\n", w.Worker, err)
	os.Exit(1)
}

func (w *worker) count(more counts) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.counts.add(more)
}

// pace waits until the rate allows a message of this size.
func (w *worker) pace(size int) {
	if w.Rate == 0 {
		return
	}
	w.mu.Lock()
	// A little is made up for, so that messages come in bursts as well as alone.
	if earliest := time.Now().Add(-20 * time.Millisecond); w.nextSend.Before(earliest) {
		w.nextSend = earliest
	}
	wait := time.Until(w.nextSend)
	w.nextSend = w.nextSend.Add(time.Second * time.Duration(1+size/rateUnit) / time.Duration(w.Rate))
	w.mu.Unlock()
	if wait > 0 {
		time.Sleep(wait + 10*time.Millisecond)
	}
}

func (w *worker) meet(peers []peer) {
	w.peers.Store(&peers)
	if w.running.Swap(true) {
		return
	}
	for i := range clients {
		random := fork(w.random)
		w.clients.Go(func() {
			for w.running.Load() {
				w.runSession(random, i == 0)
			}
		})
	}
}

// checkGrowth gives the last connections time to end, and idle memory time to be freed.
func (w *worker) checkGrowth() (usage, error) {
	for deadline := time.Now().Add(w.Stall); ; time.Sleep(100 * time.Millisecond) {
		u, err := measure(w.ep)
		if err != nil {
			return u, err
		}
		allowed := *cmp.Or(w.rested, &u)
		allowed.Descriptors += w.NICs * descriptorsPerNIC // a NIC that was removed stays closed until it is next needed
		if err = u.growth(allowed); err == nil {
			w.rested = cmp.Or(w.rested, &u)
			w.rested.Resident = min(w.rested.Resident, u.Resident) // the first may include idle pool memory
			return u, nil
		}
		if time.Now().After(deadline) {
			return u, withStacks(err)
		}
	}
}

func withStacks(err error) error {
	var stacks strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1) // a Builder takes everything
	return fmt.Errorf("%w\n%s", err, &stacks)
}
