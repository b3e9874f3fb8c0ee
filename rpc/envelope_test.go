package rpc

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
)

var (
	goldenHistory   = history{{"a", "b"}, {"token", "t"}}
	goldenEnvelopes = map[string]envelope{
		"00000000 03000000676574 00000000 13000000":                                 {method: "get"},
		"00000000 00000000 0100000064 11000000":                                     {details: "d"},
		"02000000 00000000 00000000 010000006b 020000007631 01000080 1f000000":      {metadata: Metadata{{"k", "v1"}, {"token", "t"}}},
		"02000000 00000000 00000000 00000000 00000000 0100000061 00000000 21000000": {metadata: Metadata{{}, {Key: "a"}}},
	}
)

func TestEnvelopesHaveTheirGoldenBytes(t *testing.T) {
	for text, want := range goldenEnvelopes {
		data := unhex(t, text)
		assert.Equal(t, data, want.appendTo(nil, goldenHistory))
		var got envelope
		size, err := got.cutFrom(append([]byte("body"), data...), goldenHistory)
		require.NoError(t, err)
		assert.Equal(t, len("body"), size)
		assert.Equal(t, want, got)
	}
}

func TestRepeatsCannotSwellMetadataBeyondItsLimit(t *testing.T) {
	known := history{{"k", strings.Repeat("v", 4000)}}
	swollen := envelope{metadata: slices.Repeat(Metadata(known), 17)}
	_, err := new(envelope).cutFrom(swollen.appendTo(nil, known), known)
	assert.ErrorIs(t, err, channel.ErrProtocol)
}

func FuzzEnvelope(f *testing.F) {
	for text := range goldenEnvelopes {
		f.Add(unhex(f, text))
		f.Add(unhex(f, text)[3:])
	}
	f.Fuzz(func(t *testing.T, payload []byte) {
		var e, again envelope
		size, err := e.cutFrom(payload, goldenHistory)
		if err != nil {
			require.ErrorIs(t, err, channel.ErrProtocol)
			return
		}
		require.NoError(t, e.metadata.check())
		encoded := e.appendTo(nil, goldenHistory)
		require.Len(t, encoded, e.encodedSize(goldenHistory))
		require.LessOrEqual(t, len(encoded), len(payload)-size)
		_, err = again.cutFrom(encoded, goldenHistory)
		require.NoError(t, err)
		require.Equal(t, e, again)
	})
}
