//go:build linux

package session

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// The peer may have read the bytes, answered and closed before the writer looks again.
func TestAWriteThatWasAcceptedSucceedsIfThePeerClosesButNotIfTheLinkFails(t *testing.T) {
	for want, happen := range map[error]func(*fixture){
		nil:    func(f *fixture) { f.arrive(control(wire.KindFin, wire.FlagClosing, wire.Control{})) },
		errCut: (*fixture).end,
	} {
		withFixture(t, func(t *testing.T, f *fixture) {
			f.link.Unsent = 1
			written := make(chan error, 1)
			go func() {
				_, err := f.Sender.Write([]byte{1})
				written <- err
			}()
			synctest.Wait()
			require.Empty(t, written)
			happen(f)
			require.Equal(t, want, <-written)
		})
	}
}
