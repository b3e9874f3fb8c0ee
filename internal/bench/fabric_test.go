//go:build linux

package bench

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

func TestMarksComeFromTheEnvironmentUnlessTheyAreSet(t *testing.T) {
	t.Setenv("VERBENA_TRAFFIC_CLASS", " 0x68")
	t.Setenv("VERBENA_SERVICE_LEVEL", "010")
	class, level := Settings{}.Marks()
	require.Equal(t, [2]uint8{104, 10}, [2]uint8{class, level})
	class, level = Settings{TrafficClass: 8, ServiceLevel: 1}.Marks()
	require.Equal(t, [2]uint8{8, 1}, [2]uint8{class, level})
}

func TestOffersKeepToTheGIDIndexThatIsSet(t *testing.T) {
	dev, err := soft.Driver{}.Open(soft.Name)
	require.NoError(t, err)
	defer dev.Close()
	t.Setenv("VERBENA_GID_INDEX", "auto")
	offers, err := Offers(dev, nil, netip.Addr{})
	require.NoError(t, err)
	require.Len(t, offers, 1)
	t.Setenv("VERBENA_GID_INDEX", "5")
	_, err = Offers(dev, nil, netip.Addr{})
	require.ErrorContains(t, err, "none has the GID index that is set")
}
