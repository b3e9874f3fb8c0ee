package cm

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
)

func TestADisconnectThatThePeerNeverAnsweredIsATimeout(t *testing.T) {
	require.Equal(t, ErrDisconnected, endOf(ibverbs.CMEvent{Type: ibverbs.CMDisconnected}))
	err := endOf(ibverbs.CMEvent{Type: ibverbs.CMDisconnected, Status: -int(syscall.ETIMEDOUT)})
	require.ErrorIs(t, err, ErrDisconnected)
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
}

func TestARefusalOfChangedCredentialsHasItsRemedy(t *testing.T) {
	err := explainCredentials(syscall.EACCES)
	require.ErrorIs(t, err, syscall.EACCES)
	require.ErrorContains(t, err, "changed its user")
	require.Equal(t, syscall.EMFILE, explainCredentials(syscall.EMFILE))
}
