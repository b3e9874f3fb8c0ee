//go:build linux

package channel

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
	"github.com/verbena-rdma/verbena/internal/noise"
)

// A railLog is a log handler that lets a test wait for a change of rails.
type railLog struct {
	slog.Handler
	mu       sync.Mutex
	warnings int
	// These are closed and replaced at each record, and at each about a device event.
	changed, deviceEvent chan struct{}
}

func (l *railLog) Enabled(context.Context, slog.Level) bool { return true }
func (l *railLog) WithAttrs([]slog.Attr) slog.Handler       { return l }

func (l *railLog) Handle(_ context.Context, record slog.Record) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if record.Level == slog.LevelWarn {
		l.warnings++
	}
	if record.Message == "verbena: device event" {
		close(l.deviceEvent)
		l.deviceEvent = make(chan struct{})
	}
	close(l.changed)
	l.changed = make(chan struct{})
	return nil
}

func (l *railLog) await(t *testing.T, ready func(warnings int) bool) {
	t.Helper()
	for ctx := testContext(t); ; {
		l.mu.Lock()
		changed, warnings := l.changed, l.warnings
		l.mu.Unlock()
		if ready(warnings) {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
			t.Fatal("the rails did not change as expected")
		}
	}
}

// A railHost is an endpoint with several NICs.
type railHost struct {
	*Endpoint
	nics soft.Host
	log  *railLog
}

// openRailHost gives each NIC a speed.
func openRailHost(t *testing.T, config Config, gbps ...float64) railHost {
	h := railHost{nics: newNICs(len(gbps))}
	for i, nic := range h.nics {
		nic.Describe(func(m *soft.Model) { m.Gbps = gbps[i] })
	}
	h.open(t, config)
	return h
}

func (h *railHost) open(t *testing.T, config Config) {
	playedOnly(t)
	h.log = &railLog{changed: make(chan struct{}), deviceEvent: make(chan struct{})}
	config.Transport, config.testHooks, config.Logger = RDMA, onNICs(h.nics).testHooks, slog.New(h.log)
	h.Endpoint = open(t, config)
}

// awaitRails waits until c has a rail up on each of this many ports of its host.
func (h railHost) awaitRails(t *testing.T, c interface{ Choice() Choice }, ports int) {
	t.Helper()
	h.log.await(t, func(int) bool {
		up := map[string]bool{}
		for _, rail := range c.Choice().Rails {
			if rail.Up {
				up[rail.Local] = true
			}
		}
		return len(up) == ports
	})
}

func (h railHost) nicOf(rail Rail) *soft.Faults { return h.nics[rail.Local[len("soft")]-'0'] }

func orderedRail(c interface{ Choice() Choice }) (ordered Rail) {
	for _, rail := range c.Choice().Rails {
		if rail.Ordered {
			ordered = rail
		}
	}
	return ordered
}

func TestBulkDataSpreadsOverTheFastRails(t *testing.T) {
	for _, disable := range []string{"", "windows"} {
		t.Run("disable="+disable, func(t *testing.T) {
			checkResources(t)
			const size = 16 << 20
			config := Config{Disable: disable, MaxPinned: 128 << 20}
			a, b := openRailHost(t, config, 10, 10, 10, 1), openRailHost(t, config, 10, 10, 10, 10)
			client, server := connect(t, a.Endpoint, listen(t, b.Endpoint))
			a.awaitRails(t, client, 2)
			require.Len(t, client.Choice().Rails, 2, "an idle connection has one rail standing by")

			message := func() {
				sent := sendAsync(testContext(t), t, client, 1, size)
				expect(t, server, 1, size)
				require.NoError(t, <-sent)
			}
			message()
			a.awaitRails(t, client, 4)
			b.awaitRails(t, server, 4)
			before := server.Choice().Rails
			message()
			local, _, _, remote := arenas(t, client, server, size)
			var list BlockList
			list.Add(0, 0, size)
			finisher(t)(client.WriteBlocks(testContext(t), local, remote, &list, nil))

			for i, rail := range server.Choice().Rails {
				require.Equal(t, rail.Gbps == 10, rail.Bytes > before[i].Bytes, "%+v", rail)
			}
			var total uint64
			for _, port := range a.Stats().Rails {
				require.Equal(t, RailStats{Port: port.Port, Up: 1, Bytes: port.Bytes}, port)
				require.Equal(t, port.Port != "soft3:1", port.Bytes > 0)
				total += port.Bytes
			}
			require.EqualValues(t, size, total)
			require.Zero(t, server.Stats().BytesCopied)
			require.NoError(t, client.Close())
			require.Equal(t, total, a.Stats().Rails[0].Bytes+a.Stats().Rails[1].Bytes+a.Stats().Rails[2].Bytes, "closed connections count")
		})
	}
}

// A mixedTraffic checks every kind of traffic on a connection, round after round.
type mixedTraffic struct {
	round          func()
	added, unknown uint64
}

func newMixedTraffic(t *testing.T, client, server *Conn) *mixedTraffic {
	const size, page = 2 << 20, 4096
	m, ctx, seed := new(mixedTraffic), testContext(t), 0
	local, granted, _, remote := arenas(t, client, server, size+8)
	sizes := []int{1, 2, 3, 4, 5, 6, 7, 8, 300, 9000, 100_000, 1 << 20, 9}
	var list BlockList
	for offset := 0; offset < size/2; offset += page {
		list.Add(offset, offset, page)
	}
	half := local.Slice(size/2, size)
	t.Cleanup(half.Release)
	m.round = func() {
		seed++
		for _, way := range [...][2]*Conn{{client, server}, {server, client}} {
			sent := async(func() (err error) {
				for i, n := range sizes {
					b, _ := way[0].Alloc(ctx, n)
					noise.Fill(b.Bytes(), seed+i)
					err = errors.Join(err, way[0].Send(ctx, b))
				}
				return err
			})
			for i, n := range sizes {
				expect(t, way[1], seed+i, n)
			}
			require.NoError(t, <-sent)
		}
		noise.Fill(local.Bytes()[:size], seed)
		written, writeErr := client.WriteRemote(ctx, half, remote.Slice(size/2, size))
		transfer, transferErr := client.WriteBlocks(ctx, local, remote, &list, []byte{})
		added, err := client.FetchAdd(ctx, remote.Slice(size, size+8), 1)
		require.NoError(t, err)
		expect(t, server, 0, 0)
		requirePattern(t, granted.Bytes()[:size], seed, size)
		noise.Fill(granted.Bytes()[:size], seed+1000) // a late byte would show in the reads
		awaiter(t)(written, writeErr)
		finisher(t)(transfer, transferErr)
		if _, err = added.Wait(ctx); errors.Is(err, ErrOutcomeUnknown) {
			m.unknown++
		} else {
			require.NoError(t, err)
			m.added++
		}
		read, readErr := client.ReadRemote(ctx, half, remote.Slice(size/2, size))
		finisher(t)(client.ReadBlocks(ctx, local, remote, &list, nil))
		awaiter(t)(read, readErr)
		requirePattern(t, local.Bytes()[:size], seed+1000, size)
		count := binary.NativeEndian.Uint64(granted.Bytes()[size:])
		require.True(t, m.added <= count && count <= m.added+m.unknown, "%d additions, of %d and %d unknown", count, m.added, m.unknown)
	}
	return m
}

var nicFaults = map[string]struct{ begin, end func(*soft.Faults) }{
	"port down":      {(*soft.Faults).PortDown, (*soft.Faults).PortUp},
	"cable cut":      {(*soft.Faults).CutLink, (*soft.Faults).RestoreLink},
	"link stalled":   {(*soft.Faults).StallLink, (*soft.Faults).RestoreLink},
	"device removed": {(*soft.Faults).RemoveDevice, (*soft.Faults).RestoreDevice},
	"address gone":   {(*soft.Faults).RemoveGID, func(f *soft.Faults) { f.MoveGID(1) }},
}

func TestAConnectionOutlivesEachNICInTurn(t *testing.T) {
	for name, fault := range nicFaults {
		for _, disable := range []string{"", "windows"} {
			t.Run(name+"/disable="+disable, func(t *testing.T) {
				t.Parallel()
				config := Config{Disable: disable, PeerTimeout: 4 * time.Second}
				a, b := openRailHost(t, config, 10, 10), openRailHost(t, config, 10, 10)
				client, server := connect(t, a.Endpoint, listen(t, b.Endpoint))
				traffic := newMixedTraffic(t, client, server)
				for _, end := range []struct {
					railHost
					conn *Conn
				}{{a, client}, {b, server}} {
					a.awaitRails(t, client, 2)
					b.awaitRails(t, server, 2)
					traffic.round()
					failovers, nic := end.conn.Stats().Failovers, end.nicOf(orderedRail(end.conn))
					go fault.begin(nic)
					for end.conn.Stats().Failovers == failovers {
						traffic.round()
					}
					traffic.round()
					fault.end(nic)
				}
				a.awaitRails(t, client, 2)
				traffic.round()
				require.NoError(t, client.Close())
				a.log.await(t, func(warnings int) bool { return uint64(warnings) == client.Stats().Failovers })
			})
		}
	}
}

func TestAStreamOutlivesItsNIC(t *testing.T) {
	checkResources(t)
	config := Config{PeerTimeout: 4 * time.Second}
	a, b := openRailHost(t, config, 10, 10), openRailHost(t, config, 10, 10)
	ln, err := b.ListenStream("127.0.0.1:0")
	require.NoError(t, err)
	dialled, err := a.DialStream(testContext(t), ln.Addr().String())
	require.NoError(t, err)
	accepted, err := ln.Accept()
	require.NoError(t, err)
	defer accepted.Close()
	client := dialled.(*Stream)
	a.awaitRails(t, client, 2)
	want := make([]byte, 4<<20)
	noise.Fill(want, 1)
	written := async(func() error {
		_, first := client.Write(want[:1<<20])
		a.nicOf(orderedRail(client)).CutLink()
		_, second := client.Write(want[1<<20:])
		return errors.Join(first, second, client.Close())
	})
	got, err := io.ReadAll(accepted)
	require.NoError(t, errors.Join(err, <-written))
	require.True(t, bytes.Equal(want, got))
	require.EqualValues(t, 1, client.Stats().Failovers)
}

func TestOneNICReachesWhicheverOfThePeersWorks(t *testing.T) {
	checkResources(t)
	a, b := openRailHost(t, Config{}, 10), openRailHost(t, Config{}, 10, 10)
	client, server := connect(t, a.Endpoint, listen(t, b.Endpoint))
	b.awaitRails(t, server, 2)
	lost := orderedRail(server)
	b.nicOf(lost).RemoveDevice()
	newMixedTraffic(t, client, server).round()
	require.NotEqual(t, lost.Local, orderedRail(client).Remote)
	for _, rail := range server.Choice().Rails {
		require.Equal(t, rail.Local == lost.Local, rail.Err != nil)
	}
	require.EqualValues(t, 1, server.Stats().Failovers)
}

func TestAFlapOfALonePortIsWaitedOut(t *testing.T) {
	checkResources(t)
	a, b := openRailHost(t, Config{}, 10), openRailHost(t, Config{}, 10)
	client, server := connect(t, a.Endpoint, listen(t, b.Endpoint))
	a.takeDown(a.nics[0])
	send(t, client, 1, 100)
	a.nics[0].PortUp()
	expect(t, server, 1, 100)
}

func TestWithItsLastNICAConnectionFails(t *testing.T) {
	checkResources(t)
	config := Config{PeerTimeout: time.Second}
	a, b := openRailHost(t, config, 10, 10), openRailHost(t, config, 10, 10)
	client, server := connect(t, a.Endpoint, listen(t, b.Endpoint))
	a.awaitRails(t, client, 2)
	local, _, _, remote := arenas(t, client, server, 1<<20)
	transfer, err := client.WriteBlocks(testContext(t), local, remote, endless(1<<20), nil)
	require.NoError(t, err)
	for _, nic := range a.nics {
		nic.PortDown()
	}
	_, err = transfer.Wait(testContext(t))
	require.Error(t, err)
	<-client.Done()
	var event *driver.EventError
	require.ErrorAs(t, client.Err(), &event)
	require.NotErrorIs(t, client.Err(), net.ErrClosed)
	<-server.Done()
}

func TestRailsCanBeDisabledAtEitherEnd(t *testing.T) {
	checkResources(t)
	a, b := openRailHost(t, Config{}, 10, 10), openRailHost(t, Config{Disable: " Rails, relaxed_ordering"}, 10, 10)
	client, server := connect(t, a.Endpoint, listen(t, b.Endpoint))
	newMixedTraffic(t, client, server).round()
	require.Len(t, client.Choice().Rails, 1)

	t.Setenv("VERBENA_DISABLE", "window")
	_, err := Open(nil)
	require.ErrorContains(t, err, `VERBENA_DISABLE: unknown feature "window": list any of srq, windows, inline`)
}
