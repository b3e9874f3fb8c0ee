package vgrpc

import (
	"encoding/binary"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/rpc"
)

const (
	authorityKey   = ":authority"
	contentTypeKey = "content-type"
	userAgentKey   = "user-agent"
	// headerKey divides the metadata of a unary call's reply: the trailer is before it, and the header after.
	headerKey = ":header"
)

// isReserved reports whether gRPC keeps a key for itself, and drops a user's values for it.
func isReserved(key string) bool {
	switch key {
	case contentTypeKey, userAgentKey, "te", "grpc-encoding", "grpc-message", "grpc-message-type", "grpc-status", "grpc-timeout":
		return true
	}
	return strings.HasPrefix(key, ":")
}

func appendMetadata(fields rpc.Metadata, md metadata.MD) rpc.Metadata {
	for key, values := range md {
		if !isReserved(key) {
			for _, value := range values {
				fields = append(fields, rpc.Field{Key: key, Value: value})
			}
		}
	}
	return fields
}

func toMD(fields rpc.Metadata) metadata.MD {
	md, values := make(metadata.MD, len(fields)), make([]string, len(fields))
	for i, f := range fields {
		if earlier, repeated := md[f.Key]; repeated {
			md[f.Key] = append(earlier, f.Value)
		} else {
			values[i] = f.Value
			md[f.Key] = values[i : i+1 : i+1]
		}
	}
	return md
}

// splitReply divides the metadata of a unary call's reply.
func splitReply(fields rpc.Metadata) (header, trailer rpc.Metadata, divided bool) {
	if at := slices.Index(fields, rpc.Field{Key: headerKey}); at >= 0 {
		return fields[at+1:], fields[:at], true
	}
	return nil, fields, false
}

// checkFields applies gRPC's rules for keys and values, so that a service which works here also works with
// ordinary gRPC. Its error is a status.
func checkFields(fields rpc.Metadata) error {
	for _, f := range fields {
		switch {
		case f.Key == "":
			return status.Error(codes.Internal, "there is an empty key in the header")
		case !isKey(f.Key):
			return status.Errorf(codes.Internal, "header key %q contains illegal characters not in [0-9a-z-_.]", f.Key)
		case !strings.HasSuffix(f.Key, "-bin") && !isPrintable(f.Value):
			return status.Errorf(codes.Internal, "header key %q contains value with non-printable ASCII characters", f.Key)
		}
	}
	return nil
}

func checkMetadataSize(fields rpc.Metadata) error {
	if size := fields.Size(); size > rpc.MaxMetadataSize {
		return status.Errorf(codes.Internal, "vgrpc: metadata of %d bytes is over the limit of %d", size, rpc.MaxMetadataSize)
	}
	return nil
}

func isKey(key string) bool {
	for i := range len(key) {
		if c := key[i]; (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '-' && c != '_' && c != '.' {
			return false
		}
	}
	return true
}

// isPrintable looks at eight bytes at a time, since a token has hundreds.
func isPrintable(value string) bool {
	const ones = 0x0101010101010101
	var outside uint64 // has the top bit of each byte that is below ' ' or above '~'
	for ; len(value) >= 8; value = value[8:] {
		word := binary.LittleEndian.Uint64([]byte(value[:8]))
		outside |= word | (word + ones) | (word - ' '*ones)
	}
	return outside&(0x80*ones) == 0 && !strings.ContainsFunc(value, func(c rune) bool { return c < ' ' || c > '~' })
}
