//go:build linux && cgo

package standin

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// must takes an object and its error, and closes the object when the test ends.
func must[T interface{ Close() error }](object T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, object.Close()) })
		return object
	}
}

// symbolLine is an entry of the driver's list of functions: a name and, unless it is the usual one, a version.
var symbolLine = regexp.MustCompile(`\{&l\.\w+, "(\w+)", (?:classic|"(.+)")\}`)

// stubs is a folder with a stand-in for libibverbs and its providers.
type stubs string

func buildStubs(t *testing.T) stubs {
	s := stubs(t.TempDir())
	source, err := os.ReadFile("testdata/library.c")
	require.NoError(t, err)
	loader, err := os.ReadFile("../library.go")
	require.NoError(t, err)
	byVersion := map[string]string{}
	for _, symbol := range symbolLine.FindAllStringSubmatch(string(loader), -1) {
		name, version := symbol[1], cmp.Or(symbol[2], "IBVERBS_1.1")
		byVersion[version] += name + "; "
		if !strings.Contains(string(source), name+"(") {
			source = fmt.Appendf(source, "void %s(void) { abort(); }\n", name)
		}
	}
	var script string
	for version, names := range byVersion {
		script += fmt.Sprintf("%s { %s};\n", version, names)
	}
	s.write(t, "library.c", source)
	s.write(t, "current.map", []byte(script))
	s.write(t, "old.map", []byte(strings.Replace(script, "IBVERBS_1.11", "UNRELEASED", 1)))
	s.compile(t, "current", s.path("library.c"), "-ldl", "-Wl,--version-script="+s.path("current.map"))
	s.compile(t, "provider", "testdata/provider.c")
	for _, name := range []string{"mlx5", "bnxt_re", "irdma", "mana", "efa", "rxe"} {
		s.copy(t, "provider", "lib"+name+"-rdmav34.so")
	}
	return s
}

func (s stubs) path(name string) string { return filepath.Join(string(s), name) }

func (s stubs) write(t *testing.T, name string, data []byte) {
	require.NoError(t, os.WriteFile(s.path(name), data, 0o600))
}

func (s stubs) copy(t *testing.T, from, to string) {
	data, err := os.ReadFile(s.path(from))
	require.NoError(t, err)
	s.write(t, to, data)
}

func (s stubs) compile(t *testing.T, name string, args ...string) {
	args = append([]string{"-shared", "-fPIC", "-I..", "-Wl,-Bsymbolic", "-o", s.path(name)}, args...)
	output, err := exec.CommandContext(t.Context(), cmp.Or(os.Getenv("CC"), "cc"), args...).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

// release installs the library as a release of rdma-core would, behind a link.
func (s stubs) release(t *testing.T, number string) ibverbs.Driver {
	link := s.path("link-" + number)
	if _, err := os.Stat(link); err != nil {
		s.copy(t, "current", "libibverbs.so.1.14."+number)
		require.NoError(t, os.Symlink("libibverbs.so.1.14."+number, link))
	}
	return ibverbs.Driver{Library: link}
}

// open returns a device, and a way to make queue pairs on it.
func (s stubs) open(t *testing.T, release, provider string) (driver.Device, func(driver.QPConfig) (driver.QP, error)) {
	dev := must(s.release(t, release).Open(provider))(t)
	pd, cq := must(dev.AllocPD())(t), must(dev.CreateCQ(driver.CQConfig{Entries: 1}))(t)
	return dev, func(config driver.QPConfig) (driver.QP, error) {
		config.Type, config.SendCQ, config.RecvCQ = cmp.Or(config.Type, driver.RC), cq, cq
		return pd.CreateQP(config)
	}
}

func TestOnAStandInForTheLibrary(t *testing.T) {
	s := buildStubs(t)
	for name, test := range map[string]func(*testing.T){
		"quirks withhold capabilities":             s.quirksWithholdCapabilities,
		"inline sends are withheld by release":     s.inlineIsWithheldByRelease,
		"what a provider lacks is refused by name": s.lacksAreRefusedByName,
		"an old library is refused by version":     s.oldLibraryIsRefused,
		"an overlong answer harms no neighbour":    s.overlongAnswerIsHarmless,
		"a port's tables are read":                 s.tablesAreRead,
		"a path keeps its rate and path bits":      s.pathIsKept,
	} {
		t.Run(name, test)
	}
}

func (s stubs) quirksWithholdCapabilities(t *testing.T) {
	const windows = driver.CapWindows | driver.CapWindowBounds | driver.CapPipelinedBinds
	for provider, want := range map[string]driver.Capability{
		"mlx5":    windows | driver.CapExtendedQP,
		"bnxt_re": windows,
		"mana":    driver.CapExtendedQP,
		"rxe":     driver.CapWindows | driver.CapExtendedQP,
	} {
		dev, _ := s.open(t, "60.0", provider)
		require.Equal(t, provider, dev.Attr().Provider, "although the vendor is 0")
		require.Equal(t, want.String(), dev.Attr().Capabilities.String(), provider)
	}
}

func (s stubs) inlineIsWithheldByRelease(t *testing.T) {
	for _, c := range []struct {
		release, provider string
		withheld          bool
	}{{"50.0", "bnxt_re", true}, {"50.4", "bnxt_re", false}, {"50.0", "mlx5", false}, {"60.0", "mana", true}} {
		_, create := s.open(t, c.release, c.provider)
		q, err := create(driver.QPConfig{Caps: driver.QPCaps{Inline: 64}})
		if !c.withheld {
			require.Equal(t, 96, must(q, err)(t).Caps().Inline, c)
			continue
		}
		require.ErrorIs(t, err, syscall.EINVAL, c)
		q = must(create(driver.QPConfig{}))(t)
		require.Zero(t, q.Caps().Inline, c)
		require.NoError(t, q.Modify(driver.QPAttr{State: driver.StateRTS}, driver.AttrState))
		_, err = q.PostSend([]driver.SendWR{{Op: driver.OpSend, Flags: driver.Inline}})
		require.NoError(t, err, "an empty send must not reach the provider as an inline one")
	}
}

func (s stubs) lacksAreRefusedByName(t *testing.T) {
	_, create := s.open(t, "60.0", "efa")
	_, err := create(driver.QPConfig{})
	require.ErrorIs(t, err, syscall.EOPNOTSUPP)
	require.ErrorContains(t, err, "EFA has no reliable connections")
	must(create(driver.QPConfig{Type: driver.UD}))(t)

	_, create = s.open(t, "60.0", "irdma")
	err = must(create(driver.QPConfig{}))(t).Modify(driver.QPAttr{State: driver.StateReset}, driver.AttrState)
	require.ErrorIs(t, err, syscall.EOPNOTSUPP)
}

func (s stubs) oldLibraryIsRefused(t *testing.T) {
	const name = "libibverbs.so.1.8.28.0"
	s.compile(t, name, s.path("library.c"), "-ldl", "-Wl,--version-script="+s.path("old.map"))
	_, err := ibverbs.Driver{Library: s.path(name)}.List()
	require.ErrorIs(t, err, driver.ErrNoLibrary)
	require.ErrorContains(t, err, "rdma-core 28.0, which is too old; install rdma-core 32 or later")
}

func (s stubs) overlongAnswerIsHarmless(t *testing.T) {
	// Leave gaps between live objects of the size that the driver states, where a bare answer would land.
	type neighbour [288]byte
	d, neighbours := s.release(t, "32.0"), make([]*neighbour, 4096)
	for i := range neighbours {
		neighbours[i] = new(neighbour)
	}
	for i := 0; i < len(neighbours); i += 2 {
		neighbours[i] = nil
	}
	runtime.GC()
	for range 100 {
		dev, err := d.Open("bnxt_re")
		require.NoError(t, err)
		require.NoError(t, dev.Close())
	}
	for _, n := range neighbours {
		require.True(t, n == nil || *n == neighbour{}, "the heap was overwritten")
	}
}

func (s stubs) tablesAreRead(t *testing.T) {
	dev, _ := s.open(t, "60.0", "mlx5")
	gids, err := dev.GIDs(1)
	require.NoError(t, err)
	gid := driver.GID{0xfe, 0x80}
	require.Equal(t, []driver.GIDEntry{{Index: 0, GID: gid}, {Index: 3, GID: gid}}, gids, "without another namespace's")
	keys, err := dev.PKeys(1)
	require.NoError(t, err)
	require.Equal(t, []uint16{0x7fff, 0x8001}, keys)
	port, err := dev.Port(1)
	require.NoError(t, err)
	require.True(t, port.NeedsGRH)
}

func (s stubs) pathIsKept(t *testing.T) {
	_, create := s.open(t, "60.0", "mlx5")
	q, path := must(create(driver.QPConfig{}))(t), driver.Address{Port: 1, LID: 9, StaticRate: 16, PathBits: 3}
	require.NoError(t, q.Modify(driver.QPAttr{Path: path}, driver.AttrPath))
	got, err := q.Query()
	require.NoError(t, err)
	require.Equal(t, path, got.Path)
}
