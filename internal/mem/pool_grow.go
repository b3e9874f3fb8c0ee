package mem

import "errors"

// maxIdle is how much unused memory a pool without arenas keeps while it maps more for another class.
const maxIdle = 64 << 20

// grow takes one step towards a free block of class: it maps a chunk, or evicts idle ones. It drops
// the lock for system calls, but never before it returns ErrExhausted, so Get cannot miss a release.
func (p *Pool) grow(class int) error {
	if p.closed {
		return errPoolClosed
	}
	plain := p.config.plainChunkSize(class)
	size := p.config.preferredChunkSize(class, p.classes[class].mapped)
	refusal := p.checkRoom(size, p.config.Headroom)
	if refusal != nil && size > plain {
		size, refusal = plain, p.checkRoom(plain, p.config.Headroom)
	}
	if refusal != nil || !p.config.Arenas && p.unused() > maxIdle {
		if evicted, err := p.makeRoom(size); evicted {
			return err
		}
	}
	if refusal != nil {
		return refusal
	}

	err := p.addChunk(class, size)
	if isMemlock(err) && size > plain {
		err = p.addChunk(class, plain)
	}
	if errors.Is(err, ErrExhausted) {
		return nil // another pool took the budget meanwhile, so look again
	}
	if isMemlock(err) {
		p.collect()
		if evicted, err := p.makeRoom(plain); evicted {
			return err
		}
	}
	return err
}

// checkRoom says why the limit or the budget forbids size more bytes, if it does.
func (p *Pool) checkRoom(size, headroom int) error {
	if size > p.config.Limit-p.stats.Mapped {
		return ErrExhausted
	}
	if p.config.Domain != nil {
		return p.config.Domain.budget.Check(size + headroom)
	}
	return nil
}

// addChunk maps size bytes and makes free blocks of them. It drops the lock meanwhile.
func (p *Pool) addChunk(class, size int) error {
	p.stats.Mapped += size
	p.mu.Unlock()
	chunk, blocks, err := p.mapChunk(class, size)
	p.mu.Lock()
	p.waiters.Wake()
	if err != nil {
		p.stats.Mapped -= size
		return err
	}
	own := &p.classes[class]
	own.mapped += size
	p.chunks[chunk] = struct{}{}
	p.idle++
	if p.closed {
		_, err := p.unmapChunks([]*Chunk{chunk})
		return errors.Join(errPoolClosed, err)
	}
	blocks[len(blocks)-1].next, own.free = own.free, &blocks[0]
	return nil
}

// mapChunk returns a new chunk with its blocks, which are linked in order of address.
func (p *Pool) mapChunk(class, size int) (*Chunk, []Block, error) {
	chunk := &Chunk{access: p.config.Access, returns: &p.returns, lastQueue: &p.lastQueue, class: class, touched: true}
	var err error
	if chunk.source = p.config.Source; chunk.source != nil {
		chunk.data, err = chunk.source.Take(size)
	} else {
		err = chunk.mapMemory(size, p.config.Node, p.config.Domain)
	}
	if err != nil {
		return nil, nil, err
	}
	blockSize := p.config.blockSize(class)
	blocks := make([]Block, size/blockSize)
	for i := range blocks {
		blocks[i].chunk, blocks[i].data = chunk, chunk.data[i*blockSize:][:blockSize:blockSize]
		if i > 0 {
			blocks[i-1].next = &blocks[i]
		}
	}
	return chunk, blocks, nil
}
