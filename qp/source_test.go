//go:build linux

package qp

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/verbs"
)

// withVLAN lists its GID twice, as a NIC does the link-local address that a VLAN inherits.
type withVLAN struct{ driver.Device }

func (d withVLAN) GIDs(port uint8) ([]driver.GIDEntry, error) {
	table, err := d.Device.GIDs(port)
	if err != nil {
		return nil, err
	}
	plain, vlan := table[0], table[0]
	plain.IfIndex, vlan.IfIndex, vlan.Index = 2, 7, 5
	return []driver.GIDEntry{plain, vlan}, nil
}

func TestTheChosenGIDKeepsItsInterface(t *testing.T) {
	context, err := soft.Driver{}.Open(soft.Name)
	require.NoError(t, err)
	d, err := verbs.Own(withVLAN{context}, nil)
	require.NoError(t, err)
	defer d.Close()
	dev := (*device.Device)(d)
	table, err := dev.GIDs(1)
	require.NoError(t, err)
	q, err := New(dev, &Config{GID: &table[1]})
	require.NoError(t, err)
	path, err := q.pathTo(q.Address())
	require.NoError(t, err)
	require.Equal(t, table[1].Index, path.SourceIndex)
}
