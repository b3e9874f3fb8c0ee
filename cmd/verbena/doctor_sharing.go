package main

import (
	"os"
	"slices"
	"strings"
)

const (
	folderRemedy = "mount one volume in both containers, and name it in VERBENA_SHM_DIR in each"
	usersRemedy  = "at each end, put the other's user id in VERBENA_SHM_USERS"
)

// checkSharing says how far shared memory reaches. The loopback trials report a setting that is invalid.
func (d *doctor) checkSharing() {
	if folder := strings.TrimSpace(os.Getenv("VERBENA_SHM_DIR")); folder != "" {
		d.pass("shm folder", "reaches other network namespaces that have %s too", folder)
	} else {
		d.Findings = append(d.Findings, finding{"shm folder", skipped, "none is set, so shm stays within this network namespace", folderRemedy})
	}
	if users := strings.TrimSpace(os.Getenv("VERBENA_SHM_USERS")); users != "" {
		d.pass("shm users", "shares memory with its own user, %d, and with: %s", os.Geteuid(), users)
	} else {
		d.Findings = append(d.Findings, finding{"shm users", skipped, "none is allowed, so shm stays within this user", usersRemedy})
	}
}

// sharingReach names what shared memory is confined to on this host, if anything.
func (r doctorReport) sharingReach() string {
	lacks := func(check string) bool {
		return slices.ContainsFunc(r.Findings, func(f finding) bool { return f.Check == check && f.Status == skipped })
	}
	switch folder, users := lacks("shm folder"), lacks("shm users"); {
	case folder && users:
		return "between this user's processes in this network namespace"
	case folder:
		return "within this network namespace"
	case users:
		return "between this user's processes on this host"
	}
	return ""
}

// sharingRemedy goes by the setting that an error names, since the peer's reasons arrive as text.
func sharingRemedy(err error) string {
	switch {
	case err == nil:
	case strings.Contains(err.Error(), "VERBENA_SHM_USERS"):
		return usersRemedy
	case strings.Contains(err.Error(), "VERBENA_SHM_DIR"):
		return folderRemedy
	}
	return ""
}
