package epoll

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func newSetAndBell(t *testing.T) (*Set, Bell) {
	set, err := New()
	require.NoError(t, err)
	bell, err := NewBell()
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(set.Close(), bell.Close())) })
	return set, bell
}

func poll(t *testing.T, set *Set) []Ready {
	ready := make([]Ready, 2*MaxReady)
	n, err := set.Poll(ready)
	require.NoError(t, err)
	return ready[:n]
}

func TestASetReportsLevelsAndEdgesByTheWholeToken(t *testing.T) {
	const token = 0x8102030485060708
	set, bell := newSetAndBell(t)
	require.NoError(t, set.Add(int(bell), Readable, token))
	require.ErrorIs(t, set.Add(int(bell), Readable, token), syscall.EEXIST)
	assert.Empty(t, poll(t, set))
	bell.Ring()
	bell.Ring()
	for range 2 {
		assert.Equal(t, []Ready{{token, Readable}}, poll(t, set))
	}
	bell.Clear()
	assert.Empty(t, poll(t, set))

	require.NoError(t, set.Modify(int(bell), Readable|Edge, 2))
	bell.Ring()
	assert.Equal(t, []Ready{{2, Readable}}, poll(t, set))
	assert.Empty(t, poll(t, set))

	require.NoError(t, set.Remove(int(bell)))
	bell.Ring()
	assert.Empty(t, poll(t, set))
}

// park returns once a goroutine has found the set empty, and gives the result of its Park.
func park(t *testing.T, parker *Parker, set *Set) <-chan error {
	looked, result := make(chan struct{}, 8), make(chan error, 1)
	go func() {
		result <- parker.Park(func(uintptr) bool {
			defer func() { looked <- struct{}{} }()
			n, err := set.Poll(make([]Ready, 1))
			return n > 0 || !assert.NoError(t, err)
		})
	}()
	<-looked
	assert.Empty(t, result)
	return result
}

func TestAParkerWakesForItsDescriptorAnInterruptAndClose(t *testing.T) {
	set, bell := newSetAndBell(t)
	require.NoError(t, set.Add(int(bell), Readable, 1))
	parker, err := NewParker(set.FD())
	require.NoError(t, err)

	parker.Interrupt()
	require.NoError(t, parker.Park(func(uintptr) bool { return false }), "an early interrupt is kept")
	result := park(t, parker, set)
	parker.Interrupt()
	require.NoError(t, <-result)

	result = park(t, parker, set)
	bell.Ring()
	require.NoError(t, <-result)
	bell.Clear()

	result = park(t, parker, set)
	require.NoError(t, parker.Close())
	require.Error(t, <-result)
	assert.Empty(t, poll(t, set), "the set is still open")
}

func TestAParkerRefusesWhatTheNetpollerCannotWatch(t *testing.T) {
	file, err := os.CreateTemp(t.TempDir(), "plain")
	require.NoError(t, err)
	defer file.Close()
	_, err = NewParker(int(file.Fd()))
	require.ErrorIs(t, err, os.ErrNoDeadline)
}
