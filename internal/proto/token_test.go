package proto

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/wire"
)

var (
	goldenNonce = [wire.NonceSize]byte([]byte("abcdefghijklmnop"))
	goldenToken = []byte("\x01abcdefgh\x02\x01\x00\x00")
)

func TestTokenHasItsGoldenBytes(t *testing.T) {
	require.Equal(t, goldenToken, Token(goldenNonce, 0x102))
}

func FuzzToken(f *testing.F) {
	f.Add(goldenToken)
	f.Fuzz(func(t *testing.T, token []byte) {
		if id, err := ParseToken(goldenNonce, token); err == nil {
			require.Equal(t, token, Token(goldenNonce, id))
		}
	})
}
