package buffer_test

import (
	"encoding/hex"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/buffer"
)

func unhex(t testing.TB, text string) []byte {
	data, err := hex.DecodeString(text)
	require.NoError(t, err)
	return data
}

const (
	golden       = "01" + "00" + "0013" + "a1a2a3a4" + "0102030405060708" + "0000000000001000"
	goldenNative = "01" + "00" + "071f" + "a1a2a3a4" + "0102030405060708" + "0000000000001000"
)

func TestDescriptorsKeepTheirFormat(t *testing.T) {
	remote := buffer.NewRemote(0x0102030405060708, 4096, 0xa1a2a3a4, buffer.RemoteRead|buffer.RemoteWrite|buffer.Persistent)
	data, err := remote.MarshalBinary()
	require.NoError(t, err)
	assert.Equal(t, golden, hex.EncodeToString(data))
	assert.Len(t, data, buffer.RemoteSize)
	assert.Equal(t, "4096 bytes at 0x102030405060708 for RemoteRead|RemoteWrite|Persistent", remote.String())

	var read buffer.Remote
	require.NoError(t, read.UnmarshalBinary(append(data, 0, 0, 0)), "with padding")
	assert.Equal(t, remote, read)

	require.NoError(t, read.UnmarshalBinary(unhex(t, goldenNative)))
	data, err = read.Slice(0, 4096).MarshalBinary()
	require.NoError(t, err)
	assert.Equal(t, goldenNative, hex.EncodeToString(data))
}

func TestBadDescriptorsAreRefused(t *testing.T) {
	for text, want := range map[string]string{
		"":                               "truncated: 0 bytes of 24",
		golden[:46]:                      "truncated: 23 bytes of 24",
		"02" + golden[2:]:                "version 2",
		"01000700" + golden[8:]:          "no remote use",
		golden[:32] + "8000000000000000": "beyond the address space",

		golden[:16] + "fffffffffffff001" + golden[32:]: "beyond the address space",
	} {
		remote := buffer.NewRemote(1, 1, 1, buffer.RemoteRead)
		assert.ErrorContains(t, remote.UnmarshalBinary(unhex(t, text)), want)
		_, err := remote.Slice(0, 0).MarshalBinary()
		assert.ErrorContains(t, err, want)
	}
	assert.ErrorContains(t, buffer.NewRemote(0, -1, 0, buffer.RemoteRead).Err(), "negative")
}

func FuzzRemote(f *testing.F) {
	for _, bounds := range [][2]int{{0, 4096}, {1, 4097}, {-1, 0}, {9, 8}, {4096, 4096}, {math.MinInt, math.MaxInt}} {
		f.Add(unhex(f, goldenNative), bounds[0], bounds[1])
	}
	f.Fuzz(func(t *testing.T, data []byte, from, to int) {
		var whole, again buffer.Remote
		valid := whole.UnmarshalBinary(data) == nil
		part := whole.Slice(from, to)
		require.Equal(t, valid && 0 <= from && from <= to && to <= whole.Len(), part.Err() == nil)
		if part.Err() != nil {
			return
		}
		require.Equal(t, []any{whole.Addr() + uint64(from), to - from}, []any{part.Addr(), part.Len()})
		require.GreaterOrEqual(t, part.Addr()+uint64(part.Len()), whole.Addr())
		data, err := part.MarshalBinary()
		require.NoError(t, err)
		require.NoError(t, again.UnmarshalBinary(data))
		require.Equal(t, part, again)
	})
}
