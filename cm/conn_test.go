package cm

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
)

func TestAnAcceptSucceedsIfTheClientsDisconnectComesFirst(t *testing.T) {
	accept := func(answer ibverbs.CMEventType) (*Conn, error) {
		m := new(Manager)
		defer m.stoppers.Wait()
		c := m.newConn(nil, requested)
		_, err := c.step(t.Context(), ibverbs.CMEstablished, func() error {
			c.handle(ibverbs.CMEvent{Type: answer})
			return nil
		})
		return c, err
	}
	c, err := accept(ibverbs.CMDisconnected)
	require.NoError(t, err)
	require.ErrorIs(t, c.Err(), ErrDisconnected)

	_, err = accept(ibverbs.CMRejected)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
}
