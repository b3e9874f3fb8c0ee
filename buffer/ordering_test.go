//go:build linux

package buffer_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/verbs"
	"github.com/verbena-rdma/verbena/internal/verbs/verbstest"
)

// An orderingSpy notes, for each registration, whether it asks for relaxed ordering.
type orderingSpy struct {
	driver.Device
	relaxed []bool
}

type spiedPD struct {
	driver.PD
	spy *orderingSpy
}

func (s *orderingSpy) AllocPD() (driver.PD, error) {
	pd, err := s.Device.AllocPD()
	return spiedPD{pd, s}, err
}

func (p spiedPD) Register(memory []byte, access driver.Access) (driver.MR, error) {
	p.spy.relaxed = append(p.spy.relaxed, access&driver.AccessRelaxedOrdering != 0)
	return p.PD.Register(memory, access)
}

func TestOrderingIsRelaxedOnlyWhenAsked(t *testing.T) {
	region := func(use buffer.Use) func(*testing.T, *device.Device, bool) {
		return func(t *testing.T, dev *device.Device, relaxed bool) {
			asked := use
			if relaxed {
				asked |= buffer.RelaxedOrdering
			}
			region, err := buffer.Register(dev, make([]byte, 8), asked)
			require.NoError(t, err)
			require.NoError(t, region.Close())
		}
	}
	for name, register := range map[string]func(t *testing.T, dev *device.Device, relaxed bool){
		"local region":     region(buffer.Local),
		"writable region":  region(buffer.RemoteWrite),
		"read-only region": region(buffer.ReadOnly | buffer.RemoteRead),
		"pool": func(t *testing.T, dev *device.Device, relaxed bool) {
			pool, err := buffer.NewPool(dev, &buffer.PoolConfig{RelaxedOrdering: relaxed})
			require.NoError(t, err)
			b, err := pool.TryAlloc(8)
			require.NoError(t, err)
			b.Release()
		},
		"ring": func(t *testing.T, dev *device.Device, relaxed bool) {
			_, err := buffer.NewRing(dev, &buffer.RingConfig{RelaxedOrdering: relaxed})
			require.NoError(t, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			verbstest.CheckLeaks(t)
			context, err := soft.Driver{}.Open(soft.Name)
			require.NoError(t, err)
			spy := &orderingSpy{Device: context}
			d, err := verbs.Own(spy, nil)
			require.NoError(t, err)
			defer func() { assert.NoError(t, d.Close()) }()
			for _, relaxed := range []bool{false, true, false} {
				register(t, (*device.Device)(d), relaxed)
			}
			require.Equal(t, []bool{false, true, false}, spy.relaxed)
		})
	}
}

func TestAPeerWritesToRelaxedMemoryByAnOrdinaryDescriptor(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, h *host) {
		memory, remote := h.Region(5, buffer.RemoteWrite|buffer.RelaxedOrdering)
		require.Equal(t, buffer.RemoteWrite, remote.Use())
		a, _ := h.Pair(nil)
		h.Do(a.WriteInline([]byte("hello"), remote))
		require.Equal(t, "hello", string(memory))
	})
}
