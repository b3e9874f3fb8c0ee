package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
)

const (
	// roleIdlePeer is the role of a process that holds one idle connection of a job that is Apart.
	roleIdlePeer = "idle peer"
	// peerVariable holds that process's idlePeer, as JSON.
	peerVariable = "VERBENA_BENCH_PEER"
)

type idlePeer struct {
	Address string // of the server's listener for the job
	Job     Job
}

// spawnIdlePeers makes the job's idle connections, each from a new process.
func (s *Session) spawnIdlePeers(ctx context.Context) error {
	text, err := json.Marshal(idlePeer{s.address, s.job})
	if err != nil {
		return err
	}
	if err := s.control.ask(request{Step: stepIdle}); err != nil {
		return s.explain(ctx, err)
	}
	for range s.job.Idle {
		peer, err := Spawn(ctx, roleIdlePeer, peerVariable+"="+string(text))
		if err != nil {
			return s.explain(ctx, err)
		}
		s.peers = append(s.peers, peer)
	}
	_, err = s.await(ctx)
	return err
}

// playIdlePeer is the Role named roleIdlePeer. It has no listener, and announces an empty address
// once the server has answered its one message.
func playIdlePeer(ctx context.Context, announce func(net.Addr)) (err error) {
	var p idlePeer
	if err := json.Unmarshal([]byte(os.Getenv(peerVariable)), &p); err != nil {
		return fmt.Errorf("read %s: %w", peerVariable, err)
	}
	c, err := openCarrier(p.Job)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	l, err := c.dial(ctx, p.Address, p.Job.greeting())
	if err != nil {
		return err
	}
	if err = greet(ctx, l); err == nil {
		announce(new(net.TCPAddr))
		<-ctx.Done()
	}
	return errors.Join(err, l.Close())
}
