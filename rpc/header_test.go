package rpc

import (
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
)

var goldenHeaders = map[string]header{
	"52 01 01 00 00 00 8000 0000000400000000":             {kind: kindHello, slot: 128, value: 64 << 20},
	"52 01 02 00 03 00 0201 00ca9a3b00000000 676574 6b31": {kind: kindRequest, slot: 258, value: 1e9, method: []byte("get"), user: []byte("k1")},
	"52 01 03 00 00 00 0201 0000000000000000 7631":        {kind: kindReply, slot: 258, user: []byte("v1")},
	"52 01 03 01 00 00 0700 9401000000000000":             {kind: kindReply, status: statusFailed, slot: 7, value: 404},
	"52 01 03 02 00 00 0700 0000000000000000":             {kind: kindReply, status: statusUnknownMethod, slot: 7},
	"52 01 03 03 00 00 0700 0000000000000000":             {kind: kindReply, status: statusPanic, slot: 7},
	"52 01 03 06 00 00 0700 0000000000000000":             {kind: kindReply, status: statusTooLarge, slot: 7},
	"52 01 04 04 00 00 0700 0000000000000000":             {kind: kindCancel, status: statusExpired, slot: 7},
	"52 01 04 05 00 00 0700 0000000000000000":             {kind: kindCancel, status: statusCancelled, slot: 7},
	"52 01 05 00 00 00 0000 0000000000000000":             {kind: kindGoAway},

	"52 01 01 00 00 01 8000 0000000400000000 00040000":              limits{128, 64 << 20, 1024}.hello(),
	"52 01 02 00 00 05 0700 0000000000000000":                       {kind: kindRequest, flags: flagExtended | flagHeaded, slot: 7},
	"52 01 06 00 00 02 0000 00ca9a3b00000000":                       {kind: kindHead, flags: flagEnvelope, value: 1e9},
	"52 01 07 00 08 03 0000 00ca9a3b00000000 0900000000000000":      {kind: kindOpen, flags: flagExtended | flagEnvelope, value: 1e9, stream: 9},
	"52 01 08 01 08 00 0000 9401000000000000 0900000000000000":      {kind: kindEnd, status: statusFailed, value: 404, stream: 9},
	"52 01 09 05 08 00 0000 0000000000000000 0900000000000000":      {kind: kindReset, status: statusCancelled, stream: 9},
	"52 01 0a 00 08 00 0000 0000000000000000 0900000000000000 6b31": {kind: kindData, stream: 9, user: []byte("k1")},
	"52 01 0b 00 08 00 0000 0000000000000000 0900000000000000":      {kind: kindFin, stream: 9},
	"52 01 0c 00 08 00 0000 0000020000000000 0900000000000000":      {kind: kindCredit, value: 128 << 10, stream: 9},
	"52 01 0d 00 08 00 0000 0000000000000000 0900000000000000":      {kind: kindAsk, stream: 9},
	"52 01 0e 00 08 00 0000 0000000000000000 0900000000000000":      {kind: kindPermit, stream: 9},
}

func unhex(t testing.TB, text string) []byte {
	data, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	require.NoError(t, err)
	return data
}

func TestHeadersHaveTheirGoldenBytes(t *testing.T) {
	for text, want := range goldenHeaders {
		data := unhex(t, text)
		assert.Equal(t, data, want.appendTo(nil))
		var got header
		require.NoError(t, got.parse(data))
		want.method, want.user = append([]byte{}, want.method...), append([]byte{}, want.user...)
		got.method = append([]byte{}, got.method...)
		assert.Equal(t, want, got)
	}
}

func FuzzHeader(f *testing.F) {
	for text := range goldenHeaders {
		data := unhex(f, text)
		f.Add(data)
		f.Add(data[:len(data)-3])
		f.Add(append(data, make([]byte, MaxHeaderSize+1)...))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var h header
		if err := h.parse(data); err != nil {
			require.ErrorIs(t, err, channel.ErrProtocol)
			return
		}
		require.LessOrEqual(t, len(h.method), MaxMethodSize)
		require.LessOrEqual(t, len(h.user), MaxHeaderSize)
		require.Equal(t, data, h.appendTo(nil))
		require.Equal(t, h.status == statusOK, replyError(&frame{header: h}, "m", data) == nil)
		if l, err := parseHello(data); err == nil {
			require.Positive(t, min(l.calls, l.bytes))
			require.Equal(t, h.flags&flagExtended != 0, l.streams > 0 && l.streams <= maxStreams)
		}
	})
}
