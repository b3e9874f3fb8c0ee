//go:build linux

package mem

import (
	"bytes"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/page"
)

func newRing(t testing.TB, size int) *Ring {
	t.Helper()
	ring, err := NewRing(size, 0, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, ring.Close()) })
	return ring
}

func offsetOf(b *Block) int { return int(Addr(b.Bytes()) - Addr(b.Chunk().data)) }

// A ringModel says of each 64 bytes of a ring whether a block has them.
type ringModel []bool

func (m ringModel) units(offset, n int) []bool {
	return m[offset/ringAlign:][:max(1, (n+ringAlign-1)/ringAlign)]
}

func (m ringModel) mark(b *Block, held bool) {
	units := m.units(offsetOf(b), len(b.Bytes()))
	for i := range units {
		units[i] = held
	}
}

func (m ringModel) hasGap(n, align int) bool {
	for offset := 0; offset+max(n, 1) <= len(m)*ringAlign; offset += align {
		if !slices.Contains(m.units(offset, n), true) {
			return true
		}
	}
	return false
}

func (m ringModel) heldBytes() (n int) {
	for _, held := range m {
		if held {
			n += ringAlign
		}
	}
	return n
}

func TestARingBehavesAsItsModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := page.Size * rapid.IntRange(1, 4).Draw(t, "pages")
		pd := new(fakePD)
		ring, err := NewRing(size, 0, NewDomain(pd, 0, nil))
		require.NoError(t, err)
		shared := NewSharedRing(ring)
		model := make(ringModel, size/ringAlign)
		var held []*Block // the first is held for ever
		fills := map[*Block]byte{}
		add := func(t *rapid.T, b *Block, n, align int) {
			require.Len(t, b.Bytes(), n)
			require.Zero(t, Addr(b.Bytes())%uint64(align))
			require.NotContains(t, model.units(offsetOf(b), n), true, "blocks overlap")
			model.mark(b, true)
			held, fills[b] = append(held, b), rapid.Byte().Draw(t, "fill")
			copy(b.Bytes(), bytes.Repeat([]byte{fills[b]}, n))
		}
		remove := func(t *rapid.T) *Block {
			i := rapid.IntRange(1, len(held)-1).Draw(t, "block")
			b := held[i]
			model.mark(b, false)
			held = slices.Delete(held, i, i+1)
			return b
		}
		sizes := rapid.OneOf(rapid.IntRange(0, 300), rapid.IntRange(0, size), rapid.Just(directIOAlign))
		before := ring.Cut(rapid.IntRange(0, size-ringAlign).Draw(t, "offset of the block held for ever"))
		add(t, ring.Cut(1), 1, ringAlign)
		before.Unref()

		t.Repeat(map[string]func(*rapid.T){
			"cut": func(t *rapid.T) {
				for _, n := range rapid.SliceOfN(sizes, 1, 20).Draw(t, "sizes") {
					if b := ring.Cut(n); b != nil {
						add(t, b, n, ringAlign)
					} else if len(held) <= maxSkips {
						require.False(t, model.hasGap(n, ringAlign))
					}
				}
			},
			"search": func(t *rapid.T) {
				n := sizes.Draw(t, "n")
				b := ring.Search(n)
				require.Equal(t, model.hasGap(n, ringAlign), b != nil)
				if b != nil {
					add(t, b, n, ringAlign)
				}
			},
			"get for a user": func(t *rapid.T) {
				n, align := sizes.Draw(t, "n"), ringAlign
				if n >= 4<<10 {
					align = 4 << 10
				}
				if b, err := shared.TryGet(n); model.hasGap(n, align) {
					require.NoError(t, err)
					add(t, b, n, align)
				} else {
					require.ErrorIs(t, err, ErrExhausted)
				}
			},
			"release a handle": func(t *rapid.T) {
				if len(held) > 1 {
					b := remove(t)
					handle := b.Buffer(b.Bytes(), nil)
					twin := handle.Retain()
					handle.Release()
					twin.Release()
				}
			},
			"release a run": func(t *rapid.T) {
				var views []View
				for range rapid.IntRange(0, len(held)-1).Draw(t, "count") {
					views = append(views, View{Block: remove(t)})
				}
				UnrefAll(views)
			},
			// Stats collects releases, so a check after every step would hide that Cut must.
			"stats": func(t *rapid.T) {
				require.Equal(t, PoolStats{Mapped: size, InUse: model.heldBytes(), Blocks: len(held)}, ring.Stats())
			},
			"": func(t *rapid.T) {
				for _, b := range held {
					require.Equal(t, len(b.Bytes()), bytes.Count(b.Bytes(), []byte{fills[b]}), "held bytes were overwritten")
				}
			},
		})

		require.NoError(t, ring.Close())
		require.Nil(t, ring.Search(1))
		for len(held) > 1 {
			remove(t).Unref()
		}
		require.Equal(t, PoolStats{Mapped: size, InUse: ringAlign, Blocks: 1}, ring.Stats())
		require.Equal(t, fills[held[0]], held[0].Bytes()[0])
		held[0].Unref()
		require.Zero(t, pd.locked)
		require.Equal(t, PoolStats{}, ring.Stats())
	})
}

func TestARingUsedInOrderNeverRefuses(t *testing.T) {
	const size, inFlight = 1000, 60
	ring := newRing(t, 64<<10)
	ring.Cut(20 * size).Unref()
	defer ring.Cut(size).Unref()
	var window [inFlight]View
	for i := range 10_000 {
		UnrefAll(window[i%inFlight:][:1])
		window[i%inFlight].Block = ring.Cut(size)
		require.NotNil(t, window[i%inFlight].Block, i)
	}
	UnrefAll(window[:])
}

func TestAPingPongStaysAtTheStartOfItsRing(t *testing.T) {
	ring := newRing(t, 4*mib)
	for _, n := range []int{64, 4 << 10, 64 << 10} {
		for range 200 {
			b := ring.Cut(n)
			require.LessOrEqual(t, offsetOf(b), min(collectCuts*n, collectBytes))
			b.Unref()
		}
	}
}

func TestACloggedRingRefusesQuicklyAndGoesOnFromThere(t *testing.T) {
	ring := newRing(t, 64<<10)
	var views []View
	for b := ring.Cut(ringAlign); b != nil; b = ring.Cut(ringAlign) {
		views = append(views, View{Block: b})
	}
	// The nearer gap is out of one call's reach, and the wider one is filled again.
	const gap = 4 * maxSkips
	for _, i := range []int{gap, 500, 501} {
		views[i].Block.Unref()
		views[i].Block = nil
	}
	views[500].Block = ring.Cut(2 * ringAlign)
	require.NotNil(t, views[500].Block)

	refusals := 0
	for views[gap].Block = ring.Cut(1); views[gap].Block == nil; views[gap].Block = ring.Cut(1) {
		refusals++
		require.Less(t, refusals, len(views))
	}
	assert.InDelta(t, (len(views)-500+gap)/maxSkips, refusals, 1)
	assert.Equal(t, gap*ringAlign, offsetOf(views[gap].Block))
	UnrefAll(views)
}

func TestReleasesRaceWithCutsAndWithClose(t *testing.T) {
	pd := new(fakePD)
	ring, err := NewRing(64<<10, 0, NewDomain(pd, 0, nil))
	require.NoError(t, err)
	blocks := make(chan *Block, 8)
	var releasers sync.WaitGroup
	for range 4 {
		releasers.Go(func() {
			for b := range blocks {
				assert.Equal(t, len(b.Bytes()), bytes.Count(b.Bytes(), []byte{byte(len(b.Bytes()))}))
				b.Unref()
			}
		})
	}
	for i := range 5000 {
		n := i * 37 % 2000
		b := ring.Search(n)
		require.NotNil(t, b)
		copy(b.Bytes(), bytes.Repeat([]byte{byte(n)}, n))
		blocks <- b
	}
	close(blocks)
	require.NoError(t, ring.Close())
	releasers.Wait()
	assert.Equal(t, PoolStats{}, ring.Stats())
	assert.Zero(t, pd.locked)
}

func TestARingCountsAgainstItsBudget(t *testing.T) {
	domain := NewDomain(&fakePD{limit: 3 * mib}, 0, NewBudget(4*mib))
	ring, err := NewRing(2*mib, 0, domain)
	require.NoError(t, err)
	assert.Zero(t, Addr(ring.chunk.data)%hugePage)
	assert.Nil(t, ring.Cut(-1))
	assert.Nil(t, ring.Cut(2*mib+1))

	_, err = NewRing(3*mib, 0, domain)
	require.ErrorIs(t, err, ErrExhausted)
	_, err = NewRing(2*mib, 0, domain)
	require.ErrorIs(t, err, syscall.ENOMEM)
	_, err = NewRing(0, 0, domain)
	require.ErrorContains(t, err, "outside the range")
	require.NoError(t, ring.Close())
	assert.Zero(t, domain.Registered())
}
