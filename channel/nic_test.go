//go:build linux

package channel

import (
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

func exchangeEverySize(t *testing.T, client, server *Conn) {
	t.Helper()
	for seed, n := range []int{0, 20, 64, 4096, 64 << 10, 1 << 20} {
		for from, to := range map[*Conn]*Conn{client: server, server: client} {
			sent := sendAsync(testContext(t), t, from, seed, n)
			expect(t, to, seed, n)
			require.NoError(t, <-sent)
		}
	}
}

type lines chan string

func (l lines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

func TestANICDoesWithoutWhatFailsItsFirstTrial(t *testing.T) {
	playedOnly(t)
	for feature, defect := range map[string]func(*soft.Model){
		"inline":  func(m *soft.Model) { m.CorruptsInline = true },
		"windows": func(m *soft.Model) { m.FailsBinds = true },
	} {
		t.Run(feature, func(t *testing.T) {
			checkResources(t)
			faulty, _ := simulatedCard("faulty", func(m *soft.Model) {
				m.Attr.Capabilities |= driver.CapWindows
				m.MaxInline, m.Attr.Quirks = 96, 0
				defect(m)
			})
			warnings := make(lines, 4)
			faulty.Logger = slog.New(slog.NewTextHandler(warnings, &slog.HandlerOptions{Level: slog.LevelWarn}))
			sound, _ := simulatedCard("sound", nil)
			client, server := connect(t, open(t, faulty), listen(t, open(t, sound)))
			require.Equal(t, RDMA, client.Transport())
			exchangeEverySize(t, client, server)
			require.Contains(t, <-warnings, "feature="+feature)
			require.Empty(t, warnings)
		})
	}
}

func TestATrialThatCouldNotBeMadeIsMadeAgain(t *testing.T) {
	playedOnly(t)
	checkResources(t)
	faulty, nic := simulatedCard("faulty", func(m *soft.Model) { m.CorruptsInline, m.MaxInline, m.Attr.Quirks = true, 96, 0 })
	sound, _ := simulatedCard("sound", nil)
	ep, ln := open(t, faulty), listen(t, open(t, sound))
	nic.LimitMemlock(0)
	client, _ := connect(t, ep, ln)
	require.Equal(t, TCP, client.Transport())
	nic.LimitMemlock(-1)
	client, server := connect(t, ep, ln)
	require.Equal(t, RDMA, client.Transport())
	exchangeEverySize(t, client, server)
}

func TestAPathThatLosesFullPacketsGetsALowerMTU(t *testing.T) {
	playedOnly(t)
	checkResources(t)
	narrow, _ := simulatedCard("client", func(m *soft.Model) { m.PathMTU = 1024 })
	wide, _ := simulatedCard("server", nil)
	narrow.Transport, narrow.HandshakeTimeout = RDMA, time.Hour // the last attempt does not wait that long for full packets
	wide.HandshakeTimeout = time.Hour
	ep, ln := open(t, narrow), listen(t, open(t, wide))
	for range 2 {
		client, server := connect(t, ep, ln)
		require.Equal(t, RDMA, client.Transport(), "%v", client.Choice())
		require.Equal(t, [2]int{1024, 1024}, [2]int{client.Choice().MTU, server.Choice().MTU})
		require.True(t, client.Choice().MTULowered)
		exchangeEverySize(t, client, server)
	}
}

func TestANICThatLacksSomethingHidesNoOther(t *testing.T) {
	playedOnly(t)
	for reason, lack := range map[string]func(*soft.Model){
		"iWARP":                    func(m *soft.Model) { m.Attr.IWARP = true },
		"no reliable connections":  func(m *soft.Model) { m.Attr.Quirks |= driver.QuirkNoRC },
		"no shared receive queues": func(m *soft.Model) { m.Attr.MaxSRQDepth, m.Attr.MaxQPDepth = 0, 2 },
	} {
		t.Run(reason, func(t *testing.T) {
			checkResources(t)
			nics := newNICs(2)
			nics[0].Describe(func(m *soft.Model) { lack(m); m.Gbps = 400 })
			client, server := pair(t, onNICs(nics))
			require.Equal(t, [2]string{"soft1", "soft1"}, [2]string{client.Choice().Device, server.Choice().Device})
			exchangeEverySize(t, client, server)

			alone := onNICs(nics[:1])
			_, err := Open(&alone)
			require.ErrorContains(t, err, reason)
		})
	}
}

func TestANICThatNothingUsesIsClosed(t *testing.T) {
	playedOnly(t)
	checkResources(t)
	config, nic := simulatedCard("host", nil)
	config.PeerTimeout = 2 * time.Second
	ep := open(t, config)
	ln := listen(t, ep)
	closed := func() bool { return nic.Counts().Contexts == 0 }
	sameHost, _ := connect(t, ep, ln)
	require.Equal(t, SHM, sameHost.Transport())
	require.Eventually(t, closed, time.Minute, time.Millisecond, "beside a connection on shm")

	for range 2 {
		client, err := Dialer{Endpoint: ep, Transport: RDMA}.Dial(testContext(t), ln.Addr().String())
		require.NoError(t, err)
		server, err := ln.Accept(testContext(t))
		require.NoError(t, err)
		exchangeEverySize(t, client, server)
		send(t, client, 1, 5000)
		held, err := server.Recv(testContext(t))
		require.NoError(t, err)
		require.NoError(t, client.Close())
		require.NoError(t, server.Close())
		require.Eventually(t, closed, time.Minute, time.Millisecond, "after the last connection")
		requirePattern(t, held.Bytes(), 1, 5000)
		held.Release()
	}
}

func TestFabricSettingsAreReadAsTyped(t *testing.T) {
	for variable, value := range map[string]string{
		"VERBENA_TRAFFIC_CLASS": " 0X68 ", "VERBENA_SERVICE_LEVEL": "010", "VERBENA_GID_INDEX": "0", "VERBENA_PKEY": "0x8001",
	} {
		t.Setenv(variable, value)
	}
	s, err := newSettings(nil)
	require.NoError(t, err)
	require.Equal(t, []int{104, 10, 0, 0x8001}, []int{int(s.TrafficClass), int(s.ServiceLevel), *s.GIDIndex, int(s.PKey)})
	s, err = newSettings(&Config{TrafficClass: 1, ServiceLevel: 2, GIDIndex: new(3), PKey: 4})
	require.NoError(t, err)
	require.Equal(t, []int{1, 2, 3, 4}, []int{int(s.TrafficClass), int(s.ServiceLevel), *s.GIDIndex, int(s.PKey)})
	t.Setenv("VERBENA_GID_INDEX", "Auto")
	s, err = newSettings(nil)
	require.NoError(t, err)
	require.Nil(t, s.GIDIndex)

	for setting, want := range map[string]string{
		"VERBENA_TRAFFIC_CLASS=256": "use 0 to 255", "VERBENA_SERVICE_LEVEL=high": "use 0 to 15", "VERBENA_GID_INDEX=-1": "use 0 to 255",
		"VERBENA_PKEY=8001": "such as 0x8001", "VERBENA_PKEY=0x8000": "names no partition", "VERBENA_PKEY=0x18001": "such as 0x8001",
	} {
		t.Run(setting, func(t *testing.T) {
			variable, value, _ := strings.Cut(setting, "=")
			t.Setenv(variable, value)
			_, err := Open(nil)
			require.ErrorContains(t, err, variable)
			require.ErrorContains(t, err, value)
			require.ErrorContains(t, err, want)
		})
	}
}

func TestAGIDIndexThatNoPortHasIsRefused(t *testing.T) {
	playedOnly(t)
	config, _ := simulatedCard("host", nil)
	config.Transport, config.GIDIndex = RDMA, new(3)
	_, err := Open(&config)
	require.ErrorContains(t, err, "none has the GID index that is set")
}

func TestEachFamilyConnectsToEveryOther(t *testing.T) {
	playedOnly(t)
	checkResources(t)
	endpoints, atomics := map[string]*Endpoint{}, map[string]bool{}
	for _, family := range soft.Families {
		var model soft.Model
		family.Play(&model)
		config, _ := simulatedCard(family.Name, family.Play)
		config.Transport = RDMA
		endpoints[family.Name], atomics[family.Name] = open(t, config), model.Attr.Capabilities.Has(driver.CapAtomics)
	}
	for to := range endpoints {
		ln := listen(t, endpoints[to])
		for from := range endpoints {
			t.Run(from+" to "+to, func(t *testing.T) {
				client, server := connect(t, endpoints[from], ln)
				exchangeEverySize(t, client, server)
				rights := AllowRead | AllowWrite
				if atomics[to] {
					rights |= AllowAtomic
				}
				local, remote, g := granted(t, client, server, rights)
				awaiter(t)(client.ReadRemote(testContext(t), local, remote))
				require.Equal(t, g.bytes(), local.Bytes())
				if added, err := client.FetchAdd(testContext(t), remote.Slice(0, 8), 1); atomics[from] && atomics[to] {
					awaiter(t)(added, err)
				} else if atomics[to] {
					require.ErrorIs(t, err, errors.ErrUnsupported)
				} else {
					require.Error(t, err)
				}
				require.NoError(t, errors.Join(client.Close(), server.Close()))
			})
		}
	}
}
