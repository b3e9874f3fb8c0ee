package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"sync"
	"time"
)

// restsPerRun is how many times traffic stops so that growth can be measured.
const restsPerRun = 6

type supervisor struct {
	options
	workers []*process
	readers sync.WaitGroup
	ctx     context.Context // its cause is the first failure
	fail    context.CancelCauseFunc
	retired counts // of the workers that were killed
	outages outages

	mu       sync.Mutex
	gone     map[int]bool
	lastKill time.Time
	losses   int
}

type process struct {
	cmd      *exec.Cmd
	commands *json.Encoder
	replies  chan report
	last     report
}

func supervise(o options, out io.Writer) error {
	s := &supervisor{options: o, gone: map[int]bool{}}
	s.outages.random = rand.New(rand.NewPCG(o.Seed, 1<<32))
	s.ctx, s.fail = context.WithCancelCause(context.Background())
	defer s.readers.Wait()
	defer s.fail(nil) // which kills the workers that are left

	for range o.Processes {
		s.workers = append(s.workers, s.start())
	}
	random, start, kills := rand.New(rand.NewPCG(o.Seed, 0)), time.Now(), 0
	untilKill := func() time.Duration { return time.Duration(random.Int64N(2 * int64(o.KillEvery))) }
	for rest := 1; rest <= restsPerRun; rest++ {
		s.askAll(verbMeet)
		end := start.Add(o.Duration / restsPerRun * time.Duration(rest))
		for wait := untilKill(); s.endure(min(wait, time.Until(end))) && time.Now().Before(end); wait = untilKill() {
			s.replace(1 + random.IntN(o.Processes-1))
			kills++
		}
		s.heal()
		s.askAll(verbPause)
		s.askAll(verbMeasure)
		if s.ctx.Err() != nil {
			return context.Cause(s.ctx)
		}
		fmt.Fprintf(out, "%v: %v, %d kills; first process: %v\n", time.Since(start).Round(time.Second), s.total(), kills, s.workers[0].last.Usage)
	}
	for _, p := range s.workers {
		s.dismiss(p)
		s.ask(p, command{Verb: verbExit})
	}
	if s.ctx.Err() != nil {
		return context.Cause(s.ctx)
	}
	s.readers.Wait()
	if s.total().Messages == 0 {
		return errors.New("no message got through")
	}
	fmt.Fprintf(out, "ok: %v, %d NIC faults, %d kills, which ended %d connections and dials\n", s.total(), s.outages.injected, kills, s.losses)
	return nil
}

func (s *supervisor) sleep(d time.Duration) (ok bool) {
	select {
	case <-time.After(d):
	case <-s.ctx.Done():
	}
	return s.ctx.Err() == nil
}

func (s *supervisor) total() counts {
	total := s.retired
	for _, p := range s.workers {
		total.add(p.last.Counts)
	}
	return total
}

// start, like the other steps, reports a failure through the context, and then does nothing.
func (s *supervisor) start() *process {
	s.Worker++
	p := &process{replies: make(chan report, 1)}
	output, err := p.launch(s.ctx, s.options)
	if err != nil {
		s.fail(fmt.Errorf("start a process: %w", err))
		return p
	}
	worker := s.Worker
	s.readers.Go(func() { s.read(worker, p, output) })
	s.ask(p, command{Verb: verbCount})
	return p
}

func (p *process) launch(ctx context.Context, o options) (io.Reader, error) {
	settings, err := json.Marshal(o)
	if err != nil {
		return nil, err
	}
	p.cmd = exec.CommandContext(ctx, "/proc/self/exe")
	p.cmd.Env, p.cmd.Stderr = append(os.Environ(), workerVariable+"="+string(settings)), os.Stderr
	input, err := p.cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	p.commands = json.NewEncoder(input)
	output, err := p.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	return output, p.cmd.Start()
}

func (s *supervisor) read(worker int, p *process, output io.Reader) {
	for reports := json.NewDecoder(output); ; {
		var r report
		if reports.Decode(&r) != nil {
			break
		}
		if r.Loss == nil {
			p.replies <- r
		} else if !s.excuses(r.Loss) {
			s.fail(fmt.Errorf("process %d lost its connection to process %d, which is alive: %s", worker, r.Loss.Peer, r.Loss.Error))
		}
	}
	err := p.cmd.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.gone[worker] {
		s.fail(errors.Join(fmt.Errorf("process %d ended by itself", worker), err))
	}
	close(p.replies)
}

func (s *supervisor) excuses(l *loss) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.losses++
	return s.gone[l.Peer] || l.Peer == 0 && time.Since(s.lastKill) < s.Stall
}

func (s *supervisor) dismiss(p *process) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gone[p.last.Self.Worker], s.lastKill = true, time.Now()
}

func (s *supervisor) replace(i int) {
	victim := s.workers[i]
	if s.ask(victim, command{Verb: verbCount}); s.ctx.Err() != nil {
		return
	}
	s.retired.add(victim.last.Counts)
	s.dismiss(victim)
	if err := victim.cmd.Process.Kill(); err != nil {
		s.fail(err)
	}
	s.workers[i] = s.start()
	s.askAll(verbMeet)
}

func (s *supervisor) askAll(v verb) {
	c := command{Verb: v, Faults: s.outages.faults, Unsettled: s.outages.unsettled}
	for _, p := range s.workers {
		c.Peers = append(c.Peers, p.last.Self)
	}
	s.tellAll(c)
}

// tellAll returns when all have answered.
func (s *supervisor) tellAll(c command) {
	for _, p := range s.workers {
		s.tell(p, c)
	}
	for _, p := range s.workers {
		s.hear(p, c.Verb)
	}
}

func (s *supervisor) ask(p *process, c command) {
	s.tell(p, c)
	s.hear(p, c.Verb)
}

func (s *supervisor) tell(p *process, c command) {
	if s.ctx.Err() == nil {
		_ = p.commands.Encode(c) // if the process has ended, hear says so
	}
}

func (s *supervisor) hear(p *process, v verb) {
	select {
	case r, ok := <-p.replies:
		if p.last = r; !ok {
			s.fail(fmt.Errorf("a process ended on the command %q", v))
		}
	case <-time.After(2 * s.Stall):
		s.fail(fmt.Errorf("process %d stalled on the command %q", p.last.Self.Worker, v))
	case <-s.ctx.Done():
	}
}
