package channel

import (
	"crypto/tls"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/fabric"
)

func TestEnvironmentFillsOnlyUnsetFields(t *testing.T) {
	t.Setenv("VERBENA_TRANSPORT", " RDMA ")
	t.Setenv("VERBENA_DEVICE", " mlx5_0, mlx5_1:2 ")
	t.Setenv("VERBENA_SPIN", "0")
	s, err := newSettings(nil)
	require.NoError(t, err)
	require.Equal(t, RDMA, s.Transport)
	require.Equal(t, []fabric.Selector{{Device: "mlx5_0"}, {Device: "mlx5_1", Port: 2}}, s.selectors)
	require.Equal(t, NoSpin, s.Spin)

	s, err = newSettings(&Config{Transport: Auto, Devices: "rxe0", Spin: time.Microsecond})
	require.NoError(t, err)
	require.Equal(t, Auto, s.Transport)
	require.Equal(t, []fabric.Selector{{Device: "rxe0"}}, s.selectors)
	require.Equal(t, time.Microsecond, s.Spin)

	t.Setenv("VERBENA_SPIN", " 20 µs")
	s, err = newSettings(nil)
	require.NoError(t, err)
	require.Equal(t, 20*time.Microsecond, s.Spin)
}

func TestBadSettingsAreRefusedByName(t *testing.T) {
	for variable, value := range map[string]string{"VERBENA_TRANSPORT": "udp", "VERBENA_DEVICE": "mlx5_0:x", "VERBENA_SPIN": "50", "VERBENA_SHM_USERS": "-3"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, value)
			_, err := Open(nil)
			require.ErrorContains(t, err, variable)
			require.ErrorContains(t, err, value)
		})
	}
	for want, config := range map[string]Config{
		"use auto, rdma, shm or tcp": {Transport: "ib"},
		"Config.Window is 10":        {Window: 10},
		"Config.Reactors is -1":      {Reactors: -1},
		"Config.ServiceLevel is 16":  {ServiceLevel: 16},
		"Config.Linger is -1s":       {Linger: -time.Second},
		"bypass":                     {PlainTCP: true, TLS: &tls.Config{}},
	} {
		_, err := Open(&config)
		require.ErrorContains(t, err, want)
	}
}
