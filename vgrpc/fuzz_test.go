package vgrpc

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/rpc"
)

func FuzzStatus(f *testing.F) {
	f.Add(uint32(5), "no such key", "")
	f.Add(uint32(5), "\xff", "\x08\x05\x12\x01a")
	f.Add(uint32(0), strings.Repeat("long", 300), "\x08")
	f.Fuzz(func(t *testing.T, code uint32, message, details string) {
		require.NotEqual(t, codes.OK, status.Code(decodeStatus(&rpc.Error{Code: code, Message: message, Details: details})))
		want := status.New(codes.Code(code), string([]rune(message)))
		got := status.Convert(statusOf(encodeStatus(status.New(codes.Code(code), message))))
		require.Equal(t, want.Code(), got.Code())
		require.True(t, code == 0 || len(message) > rpc.MaxMetadataSize/4 || want.Message() == got.Message())
	})
}

func FuzzPrintable(f *testing.F) {
	for _, seed := range []string{"", " ~ ~ ~ ~ ~", "1234567\x7f", "\x1f2345678", "123\xff5678", "12345678\x80", "\x00 ! ! ! !"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		require.Equal(t, !strings.ContainsFunc(value, func(c rune) bool { return c < ' ' || c > '~' }), isPrintable(value))
	})
}
