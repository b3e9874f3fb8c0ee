package bench

import "os"

// OnModel reports whether this process runs under dev/simnic, so that its RDMA devices are
// modelled and its jobs on them must be Hollow.
func OnModel() bool { return os.Getenv("SIMNIC_WORLD") != "" }
