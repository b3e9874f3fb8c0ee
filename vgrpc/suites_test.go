//go:build linux

package vgrpc_test

import (
	"context"
	"testing"

	"github.com/fullstorydev/grpchan/grpchantesting"
	"google.golang.org/grpc"
	"google.golang.org/grpc/interop"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/verbena-rdma/verbena/channel"
)

// A case that fails ends the process, with the reason on standard error.
func TestInterop(t *testing.T) {
	eachTransport(t, func(t *testing.T, config channel.Config) {
		conn := connect(t, config, func(r grpc.ServiceRegistrar) { testpb.RegisterTestServiceServer(r, interop.NewTestServer()) })
		for name, run := range map[string]func(context.Context, testpb.TestServiceClient, ...grpc.CallOption){
			"empty_unary":                 interop.DoEmptyUnaryCall,
			"large_unary":                 interop.DoLargeUnaryCall,
			"client_streaming":            interop.DoClientStreaming,
			"server_streaming":            interop.DoServerStreaming,
			"ping_pong":                   interop.DoPingPong,
			"empty_stream":                interop.DoEmptyStream,
			"timeout_on_sleeping_server":  interop.DoTimeoutOnSleepingServer,
			"cancel_after_begin":          interop.DoCancelAfterBegin,
			"cancel_after_first_response": interop.DoCancelAfterFirstResponse,
			"custom_metadata":             interop.DoCustomMetadata,
			"status_code_and_message":     interop.DoStatusCodeAndMessage,
			"special_status_message":      interop.DoSpecialStatusMessage,
			"unimplemented_service": func(ctx context.Context, _ testpb.TestServiceClient, _ ...grpc.CallOption) {
				interop.DoUnimplementedService(ctx, testpb.NewUnimplementedServiceClient(conn))
			},
		} {
			t.Run(name, func(t *testing.T) { run(testContext(t), testpb.NewTestServiceClient(conn)) })
		}
	})
}

func TestGrpchan(t *testing.T) {
	eachTransport(t, func(t *testing.T, config channel.Config) {
		conn := connect(t, config, func(r grpc.ServiceRegistrar) {
			r.RegisterService(&grpchantesting.TestService_ServiceDesc, &grpchantesting.TestServer{})
		})
		grpchantesting.RunChannelTestCases(t, conn, true)
	})
}
