package wire

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/fabric"
)

func TestTheNewestCommonVersionIsAgreed(t *testing.T) {
	ours := Greeting{MinVersion: MinVersion, MaxVersion: MaxVersion}
	require.Equal(t, unhex("8956455242454e41 0100 0200 00000000 00000000 0d0a0d0a"), ours.Append(nil, ClientMagic))
	for theirs, want := range map[Greeting]Version{
		{MinVersion: 1, MaxVersion: 1}: Version1,
		{MinVersion: 1, MaxVersion: 2}: Version2,
		{MinVersion: 2, MaxVersion: 9}: Version2,
	} {
		for _, sides := range [][2]Greeting{{ours, theirs}, {theirs, ours}} {
			version, err := Agree(sides[0], sides[1])
			require.NoError(t, err)
			require.Equal(t, want, version)
		}
	}
}

var goldenStepsV2 = map[string]Step{
	`{"hello":{"window":4096,"maxMessage":9,"host":"h","network":"n","user":7,"transports":["shm","tcp"],` +
		`"features":["pull-ahead"],"declines":{"rdma":"why"}}}`: {Hello: &Hello{
		Window: 4096, MaxMessage: 9, Host: "h", Network: "n", User: 7,
		Transports: []Transport{SHM, TCP}, Features: Features{FeaturePullAhead}, Declines: map[Transport]string{RDMA: "why"},
	}},
	`{"proposal":{"transport":"shm"}}`: {Proposal: &Proposal{Transport: SHM}},
	`{"proposal":{"transport":"rdma","client":1,"server":2,"last":true}}`: {
		Proposal: &Proposal{Transport: RDMA, Client: 1, Server: 2, Last: true},
	},
}

func TestVersion2StepsHaveTheirGoldenBytes(t *testing.T) {
	for _, steps := range []map[string]Step{goldenSteps, goldenStepsV2} {
		for golden, step := range steps {
			data, err := step.Marshal()
			require.NoError(t, err)
			require.Equal(t, string(framed(golden)), string(data))
			parsed, err := ReadStep(bytes.NewReader(data), Version2)
			require.NoError(t, err)
			require.Equal(t, step, parsed)
		}
	}
}

// laterHello is what a later release might send. Only its last candidate is understood today.
const laterHello = `{"hello":{"window":4096,"rails":{"n":4},"transports":["quic","rdma"],"features":["warp","pull-ahead"],"candidates":[` +
	`{"dev":"a","port":1,"link":9,"gid":"fe80::1","mtu":4096},` +
	`{"dev":"b","port":1,"link":"omni-path","gid":[1,2]},` +
	`{"dev":"c","port":1,"link":2,"gid":"fe80::1","type":2,"mtu":8192},` +
	`"opaque",` +
	`{"dev":"e","port":1,"link":2,"gid":"fe80::1","type":2,"mtu":4096,"speed":800}]}}`

func TestVersion2SkipsWhatItDoesNotUnderstand(t *testing.T) {
	step, err := ReadStep(bytes.NewReader(framed(laterHello)), Version2)
	require.NoError(t, err)
	hello := step.Hello
	require.Equal(t, make([]fabric.Candidate, 4), hello.Candidates[:4])
	require.Equal(t, []fabric.Pair{{Client: 4, Server: 4}}, fabric.Pairs(hello.Candidates, hello.Candidates))
	require.Equal(t, Features{FeaturePullAhead}, Features{FeaturePullAhead}.Intersect(hello.Features))

	_, err = ReadStep(bytes.NewReader(framed(laterHello)), Version1)
	require.ErrorIs(t, err, ErrProtocol)
}

func TestVersion2StepsAreChecked(t *testing.T) {
	for _, body := range []string{
		`{"hello":{"window":1}}`,
		`{"hello":{"window":4096,"maxMessage":-1}}`,
		`{"hello":{"window":4096,"transports":"tcp"}}`,
		`{"hello":{"window":4096,"candidates":[` + strings.Repeat("0,", fabric.MaxCandidates) + `0]}}`,
		`{"proposal":{"client":1e30}}`,
		`{"attach":{"nonce":"AA=="}}`,
	} {
		_, err := ReadStep(bytes.NewReader(framed(body)), Version2)
		require.ErrorIs(t, err, ErrProtocol, body)
	}
}

func TestTransportsAreOptOutOnlyInVersion1(t *testing.T) {
	hello := Hello{Transports: []Transport{RDMA}, Declines: map[Transport]string{SHM: "why"}}
	for transport, want := range map[Transport][2]bool{
		SHM: {false, false}, RDMA: {true, true}, TCP: {true, false}, "quic": {false, false},
	} {
		require.Equal(t, want, [2]bool{hello.Offers(transport, Version1), hello.Offers(transport, Version2)}, transport)
	}
}

func FuzzStepVersion2(f *testing.F) {
	f.Add(laterHello)
	for _, steps := range []map[string]Step{goldenSteps, goldenStepsV2} {
		for golden := range steps {
			f.Add(golden)
		}
	}
	f.Fuzz(func(t *testing.T, body string) {
		step, err := ReadStep(bytes.NewReader(framed(body[:min(len(body), maxStep)])), Version2)
		if err != nil {
			require.ErrorIs(t, err, ErrProtocol)
			return
		}
		require.NotContains(t, step.Failure, "\x1b")
		if step.Attach != nil {
			require.Len(t, step.Attach.Nonce, NonceSize)
		}
		if step.Hello == nil {
			return
		}
		require.GreaterOrEqual(t, step.Hello.Window, MinWindow)
		all := step.Hello.Candidates
		require.LessOrEqual(t, len(all), fabric.MaxCandidates)
		for _, pair := range fabric.Pairs(all, all) {
			require.NoError(t, all[pair.Client].Validate())
			require.NoError(t, all[pair.Server].Validate())
		}
	})
}
