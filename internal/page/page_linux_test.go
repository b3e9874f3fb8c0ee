package page

import (
	"cmp"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const largest = 64 << 10

func play(t *testing.T, size int) {
	before, sizeBefore := played, Size
	t.Cleanup(func() { played, Size = before, sizeBefore })
	played = strconv.Itoa(size)
	Size = sizeFor(played)
}

// The linker ignores -X for a variable that does not exist.
func TestTheSizeIsTheOneThatTheRunAskedFor(t *testing.T) {
	assert.Equal(t, cmp.Or(os.Getenv("VERBENA_TEST_PAGE_SIZE"), strconv.Itoa(os.Getpagesize())), strconv.Itoa(Size))
}

func TestOnlyLargerPowersOfTwoCanBePlayed(t *testing.T) {
	for _, size := range []string{"64k", "0", "-65536", "2048", "69632"} {
		assert.Panics(t, func() { sizeFor(size) }, size)
	}
}

func TestPlayedMappingsStartOnAPageAndShowTheirPartOfAFile(t *testing.T) {
	play(t, largest)
	file, err := os.Create(filepath.Join(t.TempDir(), "pages"))
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, file.Truncate(16*largest))
	for i := range 16 {
		_, err := file.WriteAt([]byte{byte(i)}, int64((i+1)*largest-1))
		require.NoError(t, err)
		mapping, err := MapShared(int(file.Fd()), i*largest, largest)
		require.NoError(t, err)
		defer func() { assert.NoError(t, Unmap(mapping)) }()
		assert.Zero(t, address(mapping)%largest)
		assert.EqualValues(t, i, mapping[largest-1])
	}
	_, err = MapShared(-1, 0, largest)
	assert.ErrorIs(t, err, unix.EBADF)
	assert.Error(t, Unmap(nil))
}

func TestARangeThatIsNotWholePlayedPagesPanics(t *testing.T) {
	play(t, largest)
	mapping, err := MapPrivate(2 * largest)
	require.NoError(t, err)
	defer func() { assert.NoError(t, Unmap(mapping)) }()
	const small = 4 << 10
	for name, call := range map[string]func(){
		"size":          func() { _, _ = MapPrivate(largest + small) },
		"offset":        func() { _, _ = MapShared(-1, small, largest) },
		"advised start": func() { _ = Advise(mapping[small:][:largest], unix.MADV_NORMAL) },
		"advised size":  func() { _ = Advise(mapping[:small], unix.MADV_NORMAL) },
		"unmapped size": func() { _ = Unmap(mapping[:small]) },
	} {
		assert.Panics(t, call, name)
	}
	assert.NoError(t, Advise(mapping[largest:], unix.MADV_NORMAL))
}

func TestWithinLeavesOutPartsOfPages(t *testing.T) {
	mapping, err := MapPrivate(3 * Size)
	require.NoError(t, err)
	defer func() { assert.NoError(t, Unmap(mapping)) }()
	assert.Len(t, Within(mapping), 3*Size)
	middle := Within(mapping[1 : 3*Size-1])
	require.Len(t, middle, Size)
	assert.Same(t, &mapping[Size], &middle[0])
	for _, part := range [][]byte{nil, mapping[1:2], mapping[:Size-1], mapping[1 : 2*Size-1]} {
		assert.Empty(t, Within(part))
	}
}

// A call that went round this package would work in the host's pages, whatever is played.
func TestTheChannelsMemoryIsMappedOnlyHere(t *testing.T) {
	direct := regexp.MustCompile(`\b(os|syscall|unix)\.(Getpagesize|Mmap|Munmap|Madvise|Mprotect|Mremap|Fallocate)\w*\(`)
	for _, root := range []string{"../mem", "../transport", "../proto", "../session", "../../buffer", "../../channel"} {
		require.NoError(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
				return err
			}
			source, err := os.ReadFile(path)
			assert.Empty(t, string(direct.Find(source)), "%s should use package page", path)
			return err
		}))
	}
}
