package packet

import (
	"errors"
	"sync"

	"github.com/verbena-rdma/verbena/internal/completion"
	"github.com/verbena-rdma/verbena/internal/track"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/reactor"
)

// Config is what a shard needs of its endpoint.
type Config struct {
	// Reactor stays the caller's, and must outlive the shard.
	Reactor *reactor.Reactor
	Waiting completion.Waiting
	// Report is told of each failure to free something, for which no caller waits. It may not block.
	Report func(error)
}

// A Shard is what the links of one medium and one reactor share.
type Shard struct {
	Queue  *completion.Queue
	Memory *Memory
	Parser Parser

	config  Config
	channel *completion.Channel
	flusher flusher
	links   sync.WaitGroup
	item    *track.Item
}

// Open puts a completion queue in front of source. If it fails, it leaves nothing to close.
func (s *Shard) Open(config Config, source Source) (err error) {
	s.config = config
	if s.Memory, err = newMemory(); err != nil {
		return err
	}
	s.Parser.memory = s.Memory
	d := &device{source: source, parser: &s.Parser}
	if s.channel, err = completion.NewChannel(d, config.Reactor); err != nil {
		return errors.Join(err, s.Memory.close())
	}
	if s.Queue, err = s.channel.NewQueue(completion.Config{Waiting: config.Waiting}, d); err != nil {
		return errors.Join(err, s.channel.Close(), s.Memory.close())
	}
	if err := s.flusher.open(config.Reactor); err != nil {
		return errors.Join(err, s.Queue.Close(), s.channel.Close(), s.Memory.close())
	}
	s.item = track.Begin("completion queue")
	return nil
}

// CatchUp delivers the packets that have been left waiting, before a timer judges a peer silent.
func (s *Shard) CatchUp() { s.Queue.CatchUp() }

// Tidy unmaps the memory that has been idle since its last call.
func (s *Shard) Tidy() { s.config.Report(s.Memory.pool.Trim()) }

// AddStats adds the shard's work and memory. It also works after Close.
func (s *Shard) AddStats(counters *transport.Counters, usage *transport.Usage) {
	counters.Add(transport.CountersOf(s.Queue))
	usage.AddPool(s.Memory.pool.Stats())
	s.Queue.Lock()
	defer s.Queue.Unlock()
	usage.AddPool(s.Memory.packs.Stats())
}

// Close waits until every link has been torn down. Blocks that are still held stay mapped.
func (s *Shard) Close() error {
	s.links.Wait()
	s.item.End()
	err := errors.Join(s.flusher.close(), s.Queue.Close(), s.channel.Close())
	s.Queue.Lock()
	defer s.Queue.Unlock()
	return errors.Join(err, s.Memory.close())
}
