package verbenatest

import (
	"fmt"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

// A Family is a line of NICs that the soft device can play. It has the limits and quirks that
// their driver's source shows, and none of their timing.
type Family string

// The families.
const (
	// MLX5 is NVIDIA's ConnectX-4 and later, which lack nothing that a channel uses.
	MLX5 Family = "mlx5"
	// Broadcom is NetXtreme-E and Thor: no memory windows, and no inline sends.
	Broadcom Family = "broadcom"
	// Intel is the E810 in RoCE mode: no shared receive queues, memory windows or atomics.
	Intel Family = "intel"
	// AMD is Pollara: no shared receive queues.
	AMD Family = "amd"
	// Azure is MANA: no shared receive queues, memory windows, atomics or inline sends.
	Azure Family = "azure"
)

// Families lists them all.
func Families() []Family {
	families := make([]Family, len(soft.Families))
	for i, family := range soft.Families {
		families[i] = Family(family.Name)
	}
	return families
}

// PlayFamily makes the device one of a family. Call it before opening endpoints, and before
// [Faults.PlayDevice], which can lower the limits further. It outlasts [Faults.Heal], and panics if the
// family is unknown.
//
// Use it on the NICs of a [Host], or with the RDMA transport. On SHM and TCP the device is no NIC, and
// has no way round a lack of memory windows.
func (f *Faults) PlayFamily(family Family) {
	i := slices.Index(Families(), family)
	if i < 0 {
		panic(fmt.Sprintf("verbenatest: PlayFamily(%q) needs one of %q", family, Families()))
	}
	f.board.Describe(soft.Families[i].Play)
}
