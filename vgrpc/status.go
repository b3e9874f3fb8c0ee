package vgrpc

import (
	"context"
	"errors"
	"fmt"
	"strings"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/rpc"
)

// longestText is what an rpc.Error's Message carries whole.
const longestText = 1 << 10

var (
	errClientClosed = status.Error(codes.Canceled, "grpc: the client connection is closing")
	errPanic        = status.Error(codes.Internal, "vgrpc: the handler panicked")

	// These are for a side that must send exactly one message. Programs may look for grpc-go's texts.
	errNoRequest      = status.Error(codes.Internal, "cardinality violation: received no request message from non-client-streaming RPC")
	errSecondRequest  = status.Error(codes.Internal, "cardinality violation: received multiple request messages for non-client-streaming RPC")
	errNoResponse     = status.Error(codes.Internal, "cardinality violation: received no response message from non-server-streaming RPC")
	errSecondResponse = status.Error(codes.Internal, "cardinality violation: expected <EOF> for non server-streaming RPCs, but received another message")
)

// An unsentError says that the connection had ended before a message could be sent.
type unsentError struct{ cause error }

func (e *unsentError) Error() string { return e.GRPCStatus().String() }
func (e *unsentError) GRPCStatus() *status.Status {
	return status.New(codes.Unavailable, e.cause.Error())
}

// handlerStatus is the status that a handler's error stands for.
func handlerStatus(err error) *status.Status {
	if st, ok := status.FromError(err); ok {
		return st
	}
	return status.FromContextError(err)
}

// encodeStatus gives the error that carries a status to the client, or nil if it is OK.
func encodeStatus(st *status.Status) error {
	if st.Code() == codes.OK {
		return nil
	}
	whole := st.Proto()
	whole.Message = string([]rune(whole.GetMessage())) // protobuf allows only UTF-8
	encoded := &rpc.Error{Code: uint32(st.Code()), Message: whole.GetMessage()}
	if len(whole.GetDetails()) > 0 || len(whole.GetMessage()) > longestText {
		details, err := proto.Marshal(whole)
		if err != nil {
			return encodeStatus(status.Newf(codes.Internal, "vgrpc: marshal the status: %v", err))
		}
		if len(details) <= rpc.MaxMetadataSize {
			encoded.Details = string(details)
		} else { // the code matters most
			encoded.Message = fmt.Sprintf("vgrpc: a status of %d bytes was cut, and has lost its details: %.200s", len(details), encoded.Message)
		}
	}
	return encoded
}

func decodeStatus(encoded *rpc.Error) error {
	if encoded.Code == uint32(codes.OK) { // the server's rpc has failed, and not its handler
		return status.Error(codes.Internal, encoded.Message)
	}
	if encoded.Details == "" {
		return status.Error(codes.Code(encoded.Code), encoded.Message)
	}
	var whole spb.Status
	if err := proto.Unmarshal([]byte(encoded.Details), &whole); err != nil || uint32(whole.GetCode()) != encoded.Code {
		return status.Errorf(codes.Internal, "vgrpc: the status with code %d and message %q has malformed details", encoded.Code, encoded.Message)
	}
	return status.ErrorProto(&whole)
}

// statusOf translates an error of package rpc or channel.
func statusOf(err error) error {
	if err == nil {
		return nil
	}
	if encoded, ok := errors.AsType[*rpc.Error](err); ok {
		return decodeStatus(encoded)
	}
	code := codes.Unavailable
	switch {
	case errors.Is(err, rpc.ErrUnavailable):
		return &unsentError{err}
	case errors.Is(err, context.DeadlineExceeded):
		code = codes.DeadlineExceeded
	case errors.Is(err, context.Canceled):
		code = codes.Canceled
	case errors.Is(err, channel.ErrTooLarge):
		code = codes.ResourceExhausted
	case errors.Is(err, errors.ErrUnsupported):
		code = codes.Unimplemented
	case errors.Is(err, rpc.ErrPanic):
		return errPanic
	case errors.Is(err, channel.ErrProtocol):
		code = codes.Internal
	}
	return status.Error(code, err.Error())
}

func unknownMethodError(fullMethod string) error {
	text := fmt.Sprintf("malformed method name: %q", fullMethod)
	if slash := strings.LastIndex(fullMethod, "/"); slash > 0 {
		text = fmt.Sprintf("unknown method %s for service %s", fullMethod[slash+1:], strings.TrimPrefix(fullMethod[:slash], "/"))
	}
	return status.Error(codes.Unimplemented, text)
}
