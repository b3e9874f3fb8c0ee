package fabric

import (
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A countedHost has two devices that share one GID table, and counts what it is asked.
type countedHost struct {
	*described
	listErr    error
	duringList func()

	lists, portQueries, addressDumps, borrowed int
}

func newCountedHost() (*countedHost, *Survey) {
	h := &countedHost{described: roce(both("10.1.0.5")), duringList: func() {}}
	survey := NewSurvey(h, Restriction{}, func(err error) error { return fmt.Errorf("explained: %w", err) })
	survey.subnets = func() map[netip.Addr]int {
		h.addressDumps++
		return nil
	}
	return h, survey
}

func (h *countedHost) List() ([]string, error) {
	h.lists++
	h.duringList()
	return []string{"card0", "card1"}, h.listErr
}

func (h *countedHost) Borrow(string) (driver.Device, func(), error) {
	h.borrowed++
	return h, func() { h.borrowed-- }, nil
}

func (h *countedHost) Port(n uint8) (driver.PortAttr, error) {
	h.portQueries++
	return h.described.Port(n)
}

func bestIndex(t *testing.T, survey *Survey) int {
	t.Helper()
	found, err := survey.Candidates(nil, netip.Addr{})
	require.NoError(t, err)
	return found[0].GIDIndex
}

func TestASurveyAsksForEachThingOnce(t *testing.T) {
	h, survey := newCountedHost()
	found, err := survey.Candidates(nil, netip.Addr{})
	require.NoError(t, err)
	require.Len(t, found, 4)
	require.Equal(t, 2, h.portQueries)
	require.Equal(t, 1, h.addressDumps)
	require.Zero(t, h.borrowed)
}

func TestASurveyIsKeptForASecondOrUntilInvalidated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, survey := newCountedHost()
		require.Equal(t, 1, bestIndex(t, survey))
		h.table = both("", "10.1.0.5")
		time.Sleep(time.Second - time.Nanosecond)
		require.Equal(t, 1, bestIndex(t, survey))
		time.Sleep(time.Nanosecond)
		require.Equal(t, 3, bestIndex(t, survey))

		h.table = both("", "", "10.1.0.5")
		survey.Invalidate()
		require.Equal(t, 5, bestIndex(t, survey))
		require.Equal(t, 3, h.lists)
		require.Len(t, survey.listings, 1)
	})
}

func TestAnEventDuringASurveyOutdatesIt(t *testing.T) {
	h, survey := newCountedHost()
	h.duringList = survey.Invalidate
	bestIndex(t, survey)
	bestIndex(t, survey)
	require.Equal(t, 2, h.lists)
}

func TestASurveyKeepsNoFailure(t *testing.T) {
	h, survey := newCountedHost()
	h.listErr = syscall.EIO
	_, err := survey.Candidates(nil, netip.Addr{})
	require.ErrorIs(t, err, syscall.EIO)

	h.listErr, h.ports[0] = nil, down
	_, err = survey.Candidates(nil, netip.Addr{})
	require.ErrorIs(t, err, driver.ErrNoDevice)
	require.Regexp(t, "^explained: .*port 1 is down\nexplained: .*port 1 is down$", err.Error())

	h.ports[0] = ethernet
	require.Equal(t, 1, bestIndex(t, survey))
}

func TestASurveyIsKeptForEachSelectionAndAddress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, survey := newCountedHost()
		own := netip.MustParseAddr("10.1.0.5")
		for range 2 {
			all, err := survey.Candidates(nil, own)
			require.NoError(t, err)
			one, err := survey.Candidates([]Selector{{Device: "card0"}}, own)
			require.NoError(t, err)
			elsewhere, err := survey.Candidates(nil, netip.MustParseAddr("192.0.2.9"))
			require.NoError(t, err)
			require.Len(t, all, 2*len(one))
			require.Less(t, all[0].Rank, elsewhere[0].Rank)
		}
		require.Equal(t, 3, h.lists)
	})
}
