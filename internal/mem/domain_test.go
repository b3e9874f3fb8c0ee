//go:build linux

package mem

import (
	"context"
	"errors"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/page"
)

const mib = 1 << 20

func TestAChunkIsRegisteredOncePerDomainUntilThatCloses(t *testing.T) {
	pds := [2]*fakePD{{}, {}}
	first, second := NewDomain(pds[0], 0, nil), NewDomain(pds[1], 0, nil)
	pool := NewPool(PoolConfig{})
	block := get(t, pool, mib)
	view := View{block, block.Bytes()[8:24]}
	for _, domain := range []*Domain{first, second, first, second} {
		sge, err := view.SGE(domain)
		require.NoError(t, err)
		assert.Equal(t, []uint64{Addr(block.Bytes()) + 8, 16, 1}, []uint64{sge.Addr, uint64(sge.Length), uint64(sge.LKey)})
		assert.EqualValues(t, mib, domain.Registered())
	}

	require.NoError(t, first.Close())
	_, err := view.SGE(first)
	require.ErrorIs(t, err, net.ErrClosed)
	assert.Equal(t, []int{0, mib}, []int{pds[0].locked, pds[1].locked})
	block.Unref()
	require.NoError(t, pool.Close())
	assert.Zero(t, pds[1].locked)
}

func TestABudgetBoundsPoolsAndRemembersARefusal(t *testing.T) {
	pd, budget := &fakePD{limit: mib}, NewBudget(2*mib)
	pool := NewPool(PoolConfig{Domain: NewDomain(pd, 0, budget)})
	defer pool.Close()
	defer get(t, pool, mib).Unref()
	for range 3 {
		_, err := pool.TryGet(mib)
		require.ErrorIs(t, err, syscall.ENOMEM)
	}
	assert.Equal(t, 2, pd.calls)

	pd.limit = 0
	budget.Relax()
	defer get(t, pool, mib).Unref()
	_, err := pool.TryGet(mib)
	require.ErrorIs(t, err, ErrExhausted)
}

func TestOnlyEssentialBlocksTakeTheHeadroomAndNoMoreThanTheirPages(t *testing.T) {
	const limit, headroom = 16 * mib, mib
	pd := new(fakePD)
	pool := NewPool(PoolConfig{Domain: NewDomain(pd, 0, NewBudget(limit)), Headroom: headroom})
	defer pool.Close()
	defer UnrefAll(fill(pool, mib))
	require.Equal(t, limit-headroom, pd.locked)
	for pd.locked < limit {
		before := pd.locked
		block, err := pool.TryGetEssential(page.Size)
		require.NoError(t, err)
		defer block.Unref()
		require.Equal(t, before+page.Size, pd.locked)
	}
	_, err := pool.TryGetEssential(page.Size)
	require.ErrorIs(t, err, ErrExhausted)
}

func TestIdleMemoryMakesWayUnderTheMemlockLimit(t *testing.T) {
	pd := &fakePD{limit: 2 * mib}
	pool := NewPool(PoolConfig{Domain: NewDomain(pd, 0, nil)})
	defer pool.Close()
	get(t, pool, mib).Unref()
	get(t, pool, 2*mib).Unref()
	assert.Equal(t, 2*mib, pd.locked)
}

func TestMemoryThatADeviceKeepsStaysMapped(t *testing.T) {
	pool := NewPool(PoolConfig{Domain: NewDomain(&fakePD{refuseDeregistration: syscall.EBUSY}, 0, nil)})
	block := get(t, pool, 1)
	data := block.Chunk().data
	block.Unref()
	require.ErrorIs(t, pool.Close(), syscall.EBUSY)
	require.NoError(t, unmap(data), "which fails for memory that is not mapped")
}

func TestARegionKnowsWhichBytesAreHeld(t *testing.T) {
	pd := new(fakePD)
	region, err := NewRegion(make([]byte, 100, 200), 0)
	require.NoError(t, err)
	low, lowErr := region.Cut(10, 20)
	high, highErr := region.Cut(20, 20)
	require.NoError(t, errors.Join(lowErr, highErr))
	request := high.Take("Send")
	_, err = request.SGE(NewDomain(pd, 0, NewBudget(1)))
	require.NoError(t, err, "the user's memory is outside the budget")
	low.Release()

	for _, c := range [][3]int{{0, 20, 0}, {0, 21, 1}, {39, 1, 1}, {40, 60, 0}, {25, 0, 0}} {
		busy, err := region.Busy(c[0], c[1])
		require.NoError(t, err)
		assert.Equal(t, c[2] == 1, busy, c)
	}
	for _, c := range [][2]int{{-1, 1}, {0, -1}, {100, 1}, {1, 1 << 62}} {
		_, err := region.Cut(c[0], c[1])
		require.ErrorContains(t, err, "outside the region")
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, region.Wait(cancelled, 0, 100), context.Canceled)
	require.ErrorIs(t, region.Close(), syscall.EBUSY)

	go request.Block.Unref()
	require.NoError(t, region.Wait(t.Context(), 0, 100))
	require.NoError(t, region.Close())
	assert.Zero(t, pd.locked)
}

func TestOnlyPoolsAndRingsGetRelaxedOrdering(t *testing.T) {
	pd := new(fakePD)
	strict, relaxed := NewDomain(pd, 0, nil), NewPrivateDomain(pd, 0, nil)
	relaxed.RelaxOrdering()
	pool := NewPool(PoolConfig{})
	defer pool.Close()
	pooled, cut := get(t, pool, 1), newRing(t, 1).Cut(1)
	defer UnrefAll([]View{{Block: pooled}, {Block: cut}})
	region, err := NewRegion(make([]byte, 1), 0)
	require.NoError(t, err)

	for _, chunk := range []*Chunk{pooled.Chunk(), cut.Chunk(), region.Chunk()} {
		for _, domain := range []*Domain{strict, relaxed} {
			_, registered := chunk.LKey(domain)
			assert.False(t, registered)
			_, err := chunk.Register(domain)
			require.NoError(t, err)
			key, registered := chunk.LKey(domain)
			assert.Equal(t, []any{uint32(pd.calls), true}, []any{key, registered})

			assert.Equal(t, domain == relaxed, pd.access&driver.AccessRelaxedOrdering != 0)
		}
	}
}

func TestARefusedRegionHasNoKeyAndIsNotTriedAgain(t *testing.T) {
	pd := &fakePD{limit: 1}
	domain := NewDomain(pd, 0, nil)
	region, err := NewRegion(make([]byte, 2), 0)
	require.NoError(t, err)
	for range 2 {
		_, err = region.Chunk().Register(domain)
		require.ErrorIs(t, err, syscall.ENOMEM)
	}
	_, hasKey := region.Chunk().LKey(domain)
	_, registered := region.Chunk().Registered(domain)
	assert.Equal(t, []any{false, false, 1}, []any{hasKey, registered, pd.calls})
}
