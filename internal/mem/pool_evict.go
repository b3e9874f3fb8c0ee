package mem

import "errors"

// Trim unmaps the chunks that have been idle since the call before.
func (p *Pool) Trim() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.collect()
	var stale []*Chunk
	for chunk := range p.chunks {
		if !chunk.touched {
			stale = append(stale, chunk)
		}
		chunk.touched = chunk.inUse > 0
	}
	_, err := p.unmapChunks(stale)
	return err
}

func (p *Pool) unused() int { return p.stats.Mapped - p.stats.InUse }

// makeRoom evicts at least size bytes, if it can. An eviction walks the free lists, so it takes a
// share of a large pool: a chunk at a time would hold up the caller for seconds.
func (p *Pool) makeRoom(size int) (evicted bool, err error) {
	return p.evictIdle(max(size, p.unused()/16))
}

// evictIdle unmaps idle chunks until want bytes are freed, or none is left.
func (p *Pool) evictIdle(want int) (evicted bool, err error) {
	var victims []*Chunk
	for chunk := range p.chunks {
		if want <= 0 || len(victims) == p.idle {
			break
		}
		if chunk.inUse == 0 {
			victims = append(victims, chunk)
			want -= len(chunk.data)
		}
	}
	return p.unmapChunks(victims)
}

// unmapChunks gives idle chunks back to the system. If there are any, it drops the lock meanwhile.
func (p *Pool) unmapChunks(victims []*Chunk) (evicted bool, err error) {
	if len(victims) == 0 {
		return false, nil
	}
	var affected [classCount]bool
	freed := 0
	for _, chunk := range victims {
		affected[chunk.class] = true
		p.classes[chunk.class].mapped -= len(chunk.data)
		freed += len(chunk.data)
		delete(p.chunks, chunk)
	}
	p.idle -= len(victims)
	for class := range affected {
		for link := &p.classes[class].free; affected[class] && *link != nil; {
			if _, kept := p.chunks[(*link).chunk]; kept {
				link = &(*link).next
			} else {
				*link = (*link).next
			}
		}
	}
	p.mu.Unlock()
	for _, chunk := range victims {
		err = errors.Join(err, chunk.destroy())
	}
	p.mu.Lock()
	p.stats.Mapped -= freed
	p.waiters.Wake()
	return true, err
}
