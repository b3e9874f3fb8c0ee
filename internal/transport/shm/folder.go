//go:build linux

package shm

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxPath is the room in a socket's address.
	maxPath = 107
	// A socket in the folder that refuses connections is a leftover once it is this old. A younger one may
	// be about to listen.
	leftoverAge = time.Minute
)

// CheckFolder says why sockets cannot be made in a folder.
func CheckFolder(folder string) error {
	if longest := maxPath - len(place{}.socketName()) - 1; len(folder) > longest {
		return fmt.Errorf("the path %s is too long for a socket in it: use one of up to %d bytes", folder, longest)
	}
	// The slash makes a file fail, with ENOTDIR.
	if err := unix.Faccessat(unix.AT_FDCWD, folder+"/", unix.W_OK|unix.X_OK, unix.AT_EACCESS); err != nil {
		return fmt.Errorf("cannot make a socket in %s: %w: name a folder that exists, and that this user can write to", folder, err)
	}
	return nil
}

// bindForAll lets every user connect, since the policy decides who is let in and says why not. It changes
// the mode in a folder of its own, where no other user can swap the socket for a link to one of our files.
func bindForAll(fd int, path string) error {
	private := strings.TrimSuffix(path, socketSuffix)
	if err := unix.Mkdir(private, 0o700); err != nil {
		return err
	}
	defer unix.Rmdir(private) //nolint:errcheck // an empty folder does no harm
	folder, err := unix.Open(private, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(folder)
	var info unix.Stat_t
	if err := unix.Fstat(folder, &info); err != nil || int(info.Uid) != os.Geteuid() || info.Mode&0o077 != 0 {
		return cmp.Or(err, errors.New("the folder does not keep what this user makes in it private"))
	}
	const name = "s"
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: filepath.Join(private, name)}); err != nil {
		return err
	}
	return cmp.Or(unix.Fchmodat(folder, name, 0o666, 0), unix.Renameat(folder, name, unix.AT_FDCWD, path))
}

// removeLeftovers removes the sockets of killed processes. Any that it cannot remove does no harm.
func removeLeftovers(folder string) {
	entries, _ := os.ReadDir(folder)
	for _, entry := range entries {
		ours, _ := filepath.Match(socketPrefix+"*"+socketSuffix, entry.Name())
		info, err := entry.Info()
		if !ours || err != nil || info.Mode().Type() != os.ModeSocket || time.Since(info.ModTime()) < leftoverAge {
			continue
		}
		path := filepath.Join(folder, entry.Name())
		if fd, err := connectTo(path); err == nil {
			_ = unix.Close(fd)
		} else if errors.Is(err, unix.ECONNREFUSED) {
			_ = os.Remove(path)
		}
	}
}
