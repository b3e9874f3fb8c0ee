package driver

import (
	"fmt"
	"regexp"
	"strconv"
)

// A Release is a version of rdma-core. The zero value is an unknown one.
type Release struct{ Major, Patch int }

// OldestRelease is the first that has every function that the driver calls.
const OldestRelease = 32

// The file ends in the soname's number, the ABI's and the release.
var libraryFile = regexp.MustCompile(`\.so\.1\.\d+\.(\d{1,4})\.(\d{1,4})$`)

// ReleaseOf reads the release from the name of a library's file, such as libibverbs.so.1.14.44.0.
func ReleaseOf(file string) (r Release) {
	if match := libraryFile.FindStringSubmatch(file); match != nil {
		r.Major, _ = strconv.Atoi(match[1]) // both are a few digits
		r.Patch, _ = strconv.Atoi(match[2])
	}
	return r
}

func (r Release) String() string { return fmt.Sprintf("%d.%d", r.Major, r.Patch) }

// An OldLibraryError reports a library from before [OldestRelease].
type OldLibraryError struct {
	Library string
	Release Release
}

func (e *OldLibraryError) Error() string {
	return fmt.Sprintf("%s is from rdma-core %v, which is too old; install rdma-core %d or later, "+
		"from a newer distribution or container image, or from the card's maker", e.Library, e.Release, OldestRelease)
}

// Unwrap returns ErrNoLibrary.
func (e *OldLibraryError) Unwrap() error { return ErrNoLibrary }
