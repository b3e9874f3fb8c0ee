package vgrpc

import (
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	grpcproto "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/verbena-rdma/verbena/buffer"
	"github.com/verbena-rdma/verbena/channel"
)

// These are grpc-go's defaults.
const (
	defaultMaxRecv = 4 << 20
	defaultMaxSend = math.MaxInt32
)

// A codec moves messages into and out of buffers, within limits on their size.
type codec struct {
	format           format
	maxSend, maxRecv int
}

// A format is one of gRPC's codecs.
type format struct {
	encoding.CodecV2
	// stock says that it is grpc-go's own for protobuf. That takes its memory from a global pool, so we
	// call the protobuf library in its place.
	stock bool
}

func formatOf(c encoding.CodecV2) format {
	t := reflect.TypeOf(c)
	return format{c, t.Kind() == reflect.Pointer && t.Elem().PkgPath() == "google.golang.org/grpc/encoding/proto"}
}

// registeredFormat looks up the codec for a content subtype, where "" stands for protobuf.
func registeredFormat(subtype string) (format, bool) {
	if subtype == "" {
		subtype = grpcproto.Name
	}
	if c := encoding.GetCodec(subtype); c != nil {
		return format{CodecV2: firstVersion{c}}, true
	}
	if c := encoding.GetCodecV2(subtype); c != nil {
		return formatOf(c), true
	}
	return format{}, false
}

const contentTypeBase = "application/grpc"

func contentType(subtype string) string {
	if subtype == "" {
		return contentTypeBase
	}
	return contentTypeBase + "+" + subtype
}

func subtypeOf(contentType string) string {
	return strings.TrimPrefix(strings.TrimPrefix(contentType, contentTypeBase), "+")
}

// firstVersion fits a codec of the older interface to the newer.
type firstVersion struct{ encoding.Codec }

func (c firstVersion) Marshal(message any) (mem.BufferSlice, error) {
	data, err := c.Codec.Marshal(message)
	return mem.BufferSlice{mem.SliceBuffer(data)}, err
}

func (c firstVersion) Unmarshal(data mem.BufferSlice, message any) error {
	return c.Codec.Unmarshal(data.Materialize(), message)
}

// marshal returns a buffer of the connection, or a status error.
func (c *codec) marshal(conn *channel.Conn, message any) (buffer.Buffer, error) {
	if message == nil {
		return c.alloc(conn, 0)
	}
	if m, ok := message.(proto.Message); ok && c.format.stock {
		return c.marshalInPlace(conn, m)
	}
	data, err := c.format.Marshal(message)
	if err != nil {
		return buffer.Buffer{}, marshalError(err)
	}
	defer data.Free()
	body, err := c.alloc(conn, data.Len())
	if err == nil {
		data.CopyTo(body.Bytes())
	}
	return body, err
}

func (c *codec) marshalInPlace(conn *channel.Conn, message proto.Message) (buffer.Buffer, error) {
	size := proto.Size(message)
	body, err := c.alloc(conn, size)
	if err != nil {
		return body, err
	}
	data, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(body.Bytes()[:0], message)
	if err == nil && len(data) != size {
		err = fmt.Errorf("the message changed from %d bytes to %d meanwhile", size, len(data))
	}
	if err != nil {
		body.Release()
		return buffer.Buffer{}, marshalError(err)
	}
	return body, nil
}

func marshalError(err error) error {
	return status.Errorf(codes.Internal, "grpc: error while marshaling: %v", err)
}

func (c *codec) alloc(conn *channel.Conn, size int) (buffer.Buffer, error) {
	if size > c.maxSend {
		return buffer.Buffer{}, status.Errorf(codes.ResourceExhausted, "trying to send message larger than max (%d vs. %d)", size, c.maxSend)
	}
	body, err := conn.Alloc(context.Background(), size)
	if err != nil && !errors.Is(err, channel.ErrTooLarge) {
		return body, &unsentError{err}
	}
	return body, statusOf(err)
}

// unmarshal leaves nothing of the message pointing into data. Its error is a status.
func (c *codec) unmarshal(data []byte, message any) (err error) {
	if len(data) > c.maxRecv {
		return status.Errorf(codes.ResourceExhausted, "grpc: received message larger than max (%d vs. %d)", len(data), c.maxRecv)
	}
	if m, ok := message.(proto.Message); ok && c.format.stock {
		err = proto.Unmarshal(data, m)
	} else {
		err = c.format.Unmarshal(mem.BufferSlice{mem.SliceBuffer(slices.Clone(data))}, message)
	}
	if err != nil {
		return status.Errorf(codes.Internal, "grpc: failed to unmarshal the received message: %v", err)
	}
	return nil
}
