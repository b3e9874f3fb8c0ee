package vgrpc

import (
	"cmp"
	"reflect"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/status"
)

// callOptions is what a call's options say before it starts. Those that ask for its results are read at its end.
type callOptions struct {
	codec        codec
	subtype      string
	authority    string
	credentials  credentials.PerRPCCredentials
	waitForReady bool
	pinned       *route
}

// parse refuses, with a status, an option that cannot be honoured.
func (o *callOptions) parse(options []grpc.CallOption) error {
	o.codec.maxSend, o.codec.maxRecv = defaultMaxSend, defaultMaxRecv
	for _, option := range options {
		switch option := option.(type) {
		case grpc.StaticMethodCallOption, grpc.EmptyCallOption, grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption,
			grpc.OnFinishCallOption:
		case grpc.MaxRetryRPCBufferSizeCallOption: // nothing is kept for a retry, which is within any bound
		case pinOption:
			o.pinned = option.route
		case grpc.FailFastCallOption:
			o.waitForReady = !option.FailFast
		case grpc.MaxRecvMsgSizeCallOption:
			o.codec.maxRecv = option.MaxRecvMsgSize
		case grpc.MaxSendMsgSizeCallOption:
			o.codec.maxSend = option.MaxSendMsgSize
		case grpc.PerRPCCredsCallOption:
			o.credentials = option.Creds
		case grpc.AuthorityOverrideCallOption:
			o.authority = option.Authority
		case grpc.ContentSubtypeCallOption:
			o.subtype = option.ContentSubtype
		case grpc.ForceCodecCallOption:
			o.codec.format = format{CodecV2: firstVersion{option.Codec}}
		case grpc.ForceCodecV2CallOption:
			o.codec.format = formatOf(option.CodecV2)
		case grpc.CompressorCallOption:
			if name := option.CompressorType; name != "" && name != encoding.Identity {
				return status.Errorf(codes.Unimplemented, "vgrpc: messages are never compressed, so grpc.UseCompressor(%q) cannot be honoured", name)
			}
		default:
			// An option of another package is for its interceptor, and means nothing to grpc-go either.
			if option == nil || reflect.Indirect(reflect.ValueOf(option)).Type().PkgPath() == "google.golang.org/grpc" {
				return status.Errorf(codes.Unimplemented, "vgrpc: the call option %T cannot be honoured", option)
			}
		}
	}
	if o.codec.format.CodecV2 != nil {
		o.subtype = cmp.Or(o.subtype, strings.ToLower(o.codec.format.Name()))
		return nil
	}
	var registered bool
	if o.codec.format, registered = registeredFormat(o.subtype); !registered {
		return status.Errorf(codes.Internal, "no codec registered for content-subtype %s", o.subtype)
	}
	return nil
}

// tellFinished calls the callbacks of grpc.OnFinish.
func tellFinished(options []grpc.CallOption, err error) {
	for _, option := range options {
		if option, ok := option.(grpc.OnFinishCallOption); ok {
			option.OnFinish(err)
		}
	}
}
