//go:build linux

package soft

import (
	"crypto/rand"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/drivertest"
)

func target(opts Options, traits drivertest.Trait) drivertest.Target {
	return drivertest.Target{
		Open: func(t *testing.T) driver.Device {
			dev, err := Driver{opts}.Open(Name)
			require.NoError(t, err)
			return dev
		},
		Group: func(*testing.T, driver.Device) driver.GID {
			group := driver.GID{0xff}
			rand.Read(group[1:])
			return group
		},
		Traits: drivertest.DetailsReceiveErrors | traits,
	}
}

func TestConformsOverSharedMemory(t *testing.T) { drivertest.Run(t, target(Options{}, 0)) }

func TestConformsOverStream(t *testing.T) {
	overStream := target(Options{}, 0) // listening, for multicast
	overStream.Link = func(t *testing.T, a, b driver.Device) (toB, toA driver.Address) {
		fdA, fdB := tcpPair(t)
		return addressOf(startStream(t, a.(*Device), fdA).GID()), addressOf(startStream(t, b.(*Device), fdB).GID())
	}
	drivertest.Run(t, overStream)
}

func TestConformsAsALesserDevice(t *testing.T) {
	faults := new(Faults)
	faults.Describe(func(m *Model) {
		m.Attr.Capabilities &^= driver.CapWindowBounds | driver.CapExtendedQP | driver.CapAtomics
		m.PurgeCompletions, m.ReuseQPNumbers, m.NoLastWQEReached = true, true, true
		m.CounterStart = 1<<32 - 3
	})
	drivertest.Run(t, target(Options{Faults: faults}, drivertest.DropsCompletionsOfResetQP|drivertest.NoLastWQEEvent))
	require.Zero(t, faults.Counts().LockedBytes)
}

func TestConformsAsEachFamily(t *testing.T) {
	for _, family := range Families {
		t.Run(family.Name, func(t *testing.T) {
			faults := new(Faults)
			faults.Describe(family.Play)
			drivertest.Run(t, target(Options{Faults: faults}, drivertest.DropsCompletionsOfResetQP))
			require.Zero(t, faults.Counts().LockedBytes)
		})
	}
}
