package wire

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fabric"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// The golden bytes are what released peers send. They never change.

func unhex(text string) []byte {
	data, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		panic(err)
	}
	return data
}

var goldenGreeting = unhex("8956455242454e41 0100 0100 03000000 00000000 0d0a0d0a")

func TestGreetingHasItsGoldenBytes(t *testing.T) {
	g := Greeting{MinVersion: MinVersion, MaxVersion: 1, Mode: ModeStream | ModeTLS}
	require.Equal(t, goldenGreeting, g.Append(nil, ClientMagic))
	require.Equal(t, unhex("8976657262656e61"), g.Append(nil, ServerMagic)[:8])
	parsed, err := ParseGreeting(goldenGreeting, ClientMagic)
	require.NoError(t, err)
	require.Equal(t, g, parsed)
	version, err := Agree(parsed, Greeting{MinVersion: 1, MaxVersion: 5, Mode: g.Mode, Reserved: 0xff})
	require.NoError(t, err)
	require.Equal(t, Version1, version)
}

var goldenSteps = map[string]Step{
	`{}`:               {},
	`{"queued":true}`:  {Queued: true},
	`{"failure":"no"}`: {Failure: "no"},
	`{"hello":{"window":262144,"maxMessage":1073741824,"host":"h","network":"n","user":7,"declines":{"shm":"why"},` +
		`"candidates":[{"dev":"mlx5_0","port":1,"link":2,"gid":"::ffff:192.0.2.1","idx":3,"type":2,"lid":4,` +
		`"mtu":4096,"pfx":24,"reads":16,"rank":2}]}}`: {Hello: &Hello{
		Window: 256 << 10, MaxMessage: MaxMessage, Host: "h", Network: "n", User: 7, Declines: map[Transport]string{"shm": "why"},
		Candidates: []fabric.Candidate{{
			Device: "mlx5_0", Port: 1, LinkLayer: driver.LinkEthernet, GID: driver.GID(unhex("00000000000000000000ffffc0000201")),
			GIDIndex: 3, GIDType: driver.GIDRoCEv2, LID: 4, MTU: 4096, Prefix: 24, Reads: 16, Rank: 2,
		}},
	}},
	`{"attach":{"gid":"::1","qp":17,"psn":18,"reads":16,"atomics":true,"conn":19,"start":20,"nonce":"MDEyMzQ1Njc4OWFiY2RlZg=="}}`: {
		Attach: &Attach{GID: driver.GID{15: 1}, QP: 17, PSN: 18, Reads: 16, Atomics: true, Conn: 19, Start: 20, Nonce: []byte("0123456789abcdef")},
	},
}

func framed(body string) []byte {
	return append([]byte{byte(len(body)), byte(len(body) >> 8)}, body...)
}

func TestStepsHaveTheirGoldenBytes(t *testing.T) {
	for golden, step := range goldenSteps {
		data, err := step.Marshal()
		require.NoError(t, err)
		require.Equal(t, string(framed(golden)), string(data))
		r := bytes.NewReader(append(data, "next"...))
		parsed, err := ReadStep(r, Version1)
		require.NoError(t, err)
		require.Equal(t, step, parsed)
		require.Equal(t, len("next"), r.Len(), "what follows may be the link's")
	}
}

func TestStepsAreChecked(t *testing.T) {
	for _, body := range []string{`[`, `{"hello":{"window":1}}`, `{"hello":{"window":4096,"candidates":[{}]}}`, `{"attach":{"nonce":"AA=="}}`} {
		_, err := ReadStep(bytes.NewReader(framed(body)), Version1)
		require.ErrorIs(t, err, ErrProtocol, body)
	}
	step, err := ReadStep(bytes.NewReader(framed(`{"later":1,"failure":"a\u001b[2J\nb"}`)), Version1)
	require.NoError(t, err)
	require.Equal(t, "a [2J b", step.Failure)
}

var goldenFrames = map[string]Frame{
	"616263 6868 01000000 02000000 03000000 0200 01 02": {
		Trailer: Trailer{Consumed: 1, Conn: 2, Sequence: 3, Flags: FlagStarved, Kind: KindData},
		Payload: []byte("abc"), Header: []byte("hh"),
	},
	"04000000 05000000 0600000000000000 0700000000000000 0800000000000000 01000000 02000000 03000000 0000 00 09": {
		Trailer: Trailer{Consumed: 1, Conn: 2, Sequence: 3, Kind: KindOffer},
		Control: Control{ID: 4, Key: 5, Offset: 6, Length: 7, Addr: 8}, Payload: []byte{}, Header: []byte{},
	},
}

func encode(f *Frame) []byte {
	return AppendEnd(append(bytes.Clone(f.Payload), f.Header...), len(f.Header), &f.Control, f.Trailer)
}

func TestFramesHaveTheirGoldenBytes(t *testing.T) {
	for golden, frame := range goldenFrames {
		require.Equal(t, unhex(golden), encode(&frame))
		var parsed Frame
		require.NoError(t, parsed.Parse(unhex(golden)))
		require.Equal(t, frame, parsed)
	}
	require.Equal(t, unhex("0300 0200 6868"), AppendRecordStart(nil, []byte("hh"), 3))
	require.Equal(t, []Kind{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}, []Kind{
		KindProbe, KindData, KindPack, KindFin, KindFinAck, KindCredit, KindAnnounce, KindPull,
		KindOffer, KindPiece, KindDone, KindCommit, KindWithdraw, KindGrant, KindRevoke, KindRevoked,
	})
	require.Equal(t, []Flags{1, 2, 4, 8, 16, 32}, []Flags{FlagStarved, FlagClosing, FlagLazy, FlagCopy, FlagLast, FlagRefused})
	require.Equal(t, [2]uint32{133, 4096}, [2]uint32{Charge(2, 3), LazyCharge})
}

// Whatever the order of sends, arrivals, receives and reports, the receiver admits what the sender
// may send, holds a bounded amount, and ends up letting the sender go on.
func FuzzHandshake(f *testing.F) {
	for golden := range goldenSteps {
		f.Add(append(bytes.Clone(goldenGreeting), framed(golden)...))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		split := min(len(data), GreetingSize)
		if g, err := ParseGreeting(data[:split], ClientMagic); err == nil {
			require.Equal(t, data[:split], g.Append(nil, ClientMagic))
			_, err = Agree(g, g)
			require.Equal(t, g.MinVersion <= g.MaxVersion, err == nil)
		}
		step, err := ReadStep(bytes.NewReader(data[split:]), Version1)
		if err != nil || step.Hello == nil {
			return
		}
		require.GreaterOrEqual(t, step.Hello.Window, MinWindow)
		all := step.Hello.Candidates
		for _, pair := range fabric.PairsV1(all, all) {
			require.Equal(t, all[pair.Client].LinkLayer, all[pair.Server].LinkLayer)
		}
	})
}

func FuzzFrame(f *testing.F) {
	for golden := range goldenFrames {
		f.Add(unhex(golden))
	}
	f.Add(unhex("0100 0100 68 61 0000 0000 01000000 02000000 03000000 0000 00 03"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var frame Frame
		if frame.Parse(data) != nil {
			return
		}
		require.Equal(t, data, encode(&frame))
		for pack := frame.Payload; ; {
			header, payload, rest, ok := NextRecord(pack)
			if !ok {
				return
			}
			record := append(AppendRecordStart(nil, header, len(payload)), payload...)
			require.Equal(t, pack[:len(pack)-len(rest)], record)
			pack = rest
		}
	})
}
