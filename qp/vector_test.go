//go:build linux

package qp_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/verbs"
	"github.com/verbena-rdma/verbena/qp"
)

// A vectorLog is a device that notes the completion vectors in use.
type vectorLog struct {
	driver.Device
	used map[int]bool
}

func (l vectorLog) CreateCQ(config driver.CQConfig) (driver.CQ, error) {
	l.used[config.Vector] = true
	return l.Device.CreateCQ(config)
}

func TestOwnCompletionQueuesSpreadOverTheVectors(t *testing.T) {
	context, err := soft.Driver{}.Open(soft.Name)
	require.NoError(t, err)
	log := vectorLog{context, map[int]bool{}}
	d, err := verbs.Own(log, nil)
	require.NoError(t, err)
	defer func() { assert.NoError(t, d.Close()) }()
	for name, create := range map[string]func(*device.Device) (any, error){
		"QP":  func(dev *device.Device) (any, error) { return qp.New(dev, nil) },
		"SRQ": func(dev *device.Device) (any, error) { return qp.NewSRQ(dev, nil) },
	} {
		clear(log.used)
		for range 16 {
			_, err := create((*device.Device)(d))
			require.NoError(t, err)
		}
		assert.Greater(t, len(log.used), 1, name)
	}
}
