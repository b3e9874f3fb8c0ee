package diagnose

import "github.com/verbena-rdma/verbena/internal/driver"

// Unsupported reports a device of a kind that can carry no channel, however it is set up.
func Unsupported(device driver.DeviceAttr) *Problem {
	const useTCP = "use an InfiniBand or RoCE card, or let channels run on tcp"
	switch {
	case device.IWARP && device.Provider == "irdma":
		return &Problem{
			Cause:  device.Name + " is in iWARP mode, and iWARP is not supported",
			Remedy: `if the card has RoCE, switch to it with the devlink parameters enable_iwarp and enable_roce; or let channels run on tcp`,
		}
	case device.IWARP:
		return &Problem{Cause: device.Name + " is an iWARP device, and iWARP is not supported", Remedy: useTCP}
	case device.Provider == "efa":
		return &Problem{Cause: device.Name + " is an AWS EFA device, and EFA is not supported: it has no reliable connections", Remedy: useTCP}
	case device.Quirks.Has(driver.QuirkNoRC):
		return &Problem{Cause: device.Name + " has no reliable connections", Remedy: useTCP}
	}
	return nil
}
