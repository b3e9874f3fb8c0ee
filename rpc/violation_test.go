//go:build linux

package rpc_test

import (
	"encoding/binary"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/verbenatest"
)

const (
	rawHello, rawRequest, rawReply, rawCancel        = 1, 2, 3, 4
	rawOpen, rawEnd, rawData, rawFin, rawCredit      = 7, 8, 10, 11, 12
	rawFlagsAt, rawExtended, rawEnveloped, rawHeaded = 5, 1, 2, 4
)

// rawHeader is written from the manual, apart from the package's own encoder.
func rawHeader(kind byte, slot int, value uint64, method string) []byte {
	header := []byte{'R', 1, kind, 0, byte(len(method)), 0, byte(slot), byte(slot >> 8)}
	return append(binary.LittleEndian.AppendUint64(header, value), method...)
}

func flagged(header []byte, flags byte) []byte {
	header[rawFlagsAt] = flags
	return header
}

func rawStreamHeader(kind byte, id, value uint64) []byte {
	return rawHeader(kind, 0, value, string(binary.LittleEndian.AppendUint64(nil, id)))
}

// rawEnvelope names a method, and has no metadata.
func rawEnvelope(method string) []byte {
	p := append(binary.LittleEndian.AppendUint32(make([]byte, 4), uint32(len(method))), method...)
	return binary.LittleEndian.AppendUint32(append(p, 0, 0, 0, 0), uint32(len(p)+8))
}

func (s *service) sendRaw(conn *channel.Conn, header, payload []byte) error {
	body, err := conn.Alloc(s.ctx, len(payload))
	if err != nil {
		return err
	}
	copy(body.Bytes(), payload)
	return conn.SendMessage(s.ctx, header, body)
}

// dialRaw returns a connection that has been greeted.
func (s *service) dialRaw() *channel.Conn {
	conn, err := s.callers.Dial(s.ctx, s.address)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	hello, err := conn.Recv(s.ctx)
	require.NoError(s.t, err)
	hello.Release()
	return conn
}

func TestAClientThatBreaksTheProtocolIsCutOffAlone(t *testing.T) {
	hold := func(slot int) []byte { return rawHeader(rawRequest, slot, 0, "hold") }
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{MaxCalls: 4, MaxBytes: 150})
		client := s.client()
		for cause, headers := range map[string][][]byte{
			"no rpc header":           {nil},
			"version 2":               {{'R', 2}},
			"beyond the limit of 4":   {hold(4)},
			"kind 2 for call 1":       {hold(1), hold(1)},
			"kind 3 for call 0":       {rawHeader(rawReply, 0, 0, "")},
			"beyond the limit of 150": {hold(0), hold(1)},
		} {
			conn := s.dialRaw()
			for _, header := range headers {
				body, err := conn.Alloc(s.ctx, 100)
				require.NoError(t, err)
				require.NoError(t, conn.SendMessage(s.ctx, header, body))
			}
			assert.Contains(t, await(t, s.logged), cause)
			_, err := conn.Recv(s.ctx)
			assert.Equal(t, io.EOF, err)
			s.requireEcho(client)
		}
	})
}

func TestAClientThatAbusesStreamsIsCutOffAlone(t *testing.T) {
	type message struct{ header, payload []byte }
	open := func(id uint64) message {
		return message{flagged(rawStreamHeader(rawOpen, id, 0), rawExtended|rawEnveloped), rawEnvelope("hold")}
	}
	data := func(n int) message { return message{rawStreamHeader(rawData, 1, 0), make([]byte, n)} }
	eachTransport(t, func(t *testing.T, m medium) {
		s := start(t, m, &rpc.ServerConfig{MaxStreams: 2})
		client := s.client()
		for cause, messages := range map[string][]message{
			"streams are beyond the limit of 2": {open(1), open(2), open(3)},
			"kind 7 for stream 1":               {open(1), open(1)},
			"kind 8 for stream 1":               {open(1), {header: rawStreamHeader(rawEnd, 1, 0)}},
			"kind 10 for stream 1":              {open(1), {header: rawStreamHeader(rawFin, 1, 0)}, data(1)},
			"beyond the credit":                 {open(1), data(300 << 10), data(300 << 10)},
			"sent beyond the credit":            {open(1), data(rpc.StreamWindow)},
			"never spent":                       {open(1), {header: rawStreamHeader(rawCredit, 1, 1)}},
			"names a stream with 0 bytes":       {{header: rawHeader(rawData, 0, 0, "")}},
			"has no head":                       {{header: flagged(rawHeader(rawRequest, 0, 0, "hold"), rawHeaded)}},
			"has no envelope":                   {{header: flagged(rawHeader(rawRequest, 0, 0, "hold"), rawEnveloped)}},
		} {
			conn := s.dialRaw()
			for _, m := range messages {
				require.NoError(t, s.sendRaw(conn, m.header, m.payload))
			}
			assert.Contains(t, await(t, s.logged), cause)
			_, err := conn.Recv(s.ctx)
			assert.Equal(t, io.EOF, err)
			s.requireEcho(client)
		}
	})
}

func TestAServerThatBreaksTheProtocolFailsTheCall(t *testing.T) {
	hello := rawHeader(rawHello, 4, 100, "")
	eachTransport(t, func(t *testing.T, m medium) {
		config := m.config(channel.Config{})
		callers := verbenatest.Open(t, config)
		ln, err := verbenatest.Open(t, config).Listen("127.0.0.1:0")
		require.NoError(t, err)
		for cause, headers := range map[string][][]byte{
			"no rpc header":       {nil},
			"version 9":           {{'R', 9}},
			"0 calls":             {rawHeader(rawHello, 0, 100, "")},
			"kind 3 for call 3":   {hello, rawHeader(rawReply, 3, 0, "")},
			"kind 1 for call 4":   {hello, hello},
			"no limit on streams": {flagged(rawHeader(rawHello, 4, 100, ""), rawExtended)},
			"kind 8 for stream 5": {hello, rawStreamHeader(rawEnd, 5, 0)},
		} {
			client := rpc.NewClient(callers, ln.Addr().String())
			done := goCall(t.Context(), client, "echo", "", 0)
			conn, err := ln.Accept(t.Context())
			require.NoError(t, err)
			require.NoError(t, conn.SendMessage(t.Context(), headers[0]))
			for _, header := range headers[1:] {
				request, err := conn.Recv(t.Context())
				require.NoError(t, err)
				request.Release()
				require.NoError(t, conn.SendMessage(t.Context(), header))
			}
			err = await(t, done)
			assert.ErrorIs(t, err, channel.ErrProtocol)
			assert.ErrorContains(t, err, cause)
			assert.NoError(t, client.Close())
			assert.NoError(t, conn.Close())
		}
	})
}
