//go:build linux

package vgrpc_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/stats"

	"github.com/verbena-rdma/verbena/channel"
	"github.com/verbena-rdma/verbena/verbenatest"
	"github.com/verbena-rdma/verbena/vgrpc"
)

func TestHealthAndReflectionServeBothKindsOfClient(t *testing.T) {
	eachTransport(t, func(t *testing.T, config channel.Config) {
		checker, ctx := health.NewServer(), testContext(t)
		_, address := serve(t, verbenatest.Open(t, &config), anyPort, nil, func(r grpc.ServiceRegistrar) {
			healthpb.RegisterHealthServer(r, checker)
			reflection.RegisterV1(r.(*vgrpc.Server))
		})
		for _, conn := range []grpc.ClientConnInterface{dial(t, verbenatest.Open(t, &config), address, nil), dialPlain(t, address, unencrypted)} {
			checker.Resume()
			watch, err := healthpb.NewHealthClient(conn).Watch(ctx, &healthpb.HealthCheckRequest{})
			require.NoError(t, err)
			for _, want := range []healthpb.HealthCheckResponse_ServingStatus{healthpb.HealthCheckResponse_SERVING, healthpb.HealthCheckResponse_NOT_SERVING} {
				watched, err := watch.Recv()
				require.NoError(t, err)
				checked, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{})
				require.NoError(t, err)
				assert.Equal(t, []any{want, want}, []any{watched.GetStatus(), checked.GetStatus()})
				checker.Shutdown()
			}

			mirror, err := reflectionpb.NewServerReflectionClient(conn).ServerReflectionInfo(ctx)
			require.NoError(t, err)
			require.NoError(t, mirror.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}))
			listed, err := mirror.Recv()
			require.NoError(t, err)
			var names []string
			for _, service := range listed.GetListServicesResponse().GetService() {
				names = append(names, service.GetName())
			}
			assert.Equal(t, []string{"grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection"}, names)
		}
	})
}

func TestOpenTelemetryJoinsBothEndsInOneTrace(t *testing.T) {
	verbenatest.CheckLeaks(t)
	spans := tracetest.NewSpanRecorder()
	options := []otelgrpc.Option{
		otelgrpc.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))),
		otelgrpc.WithPropagators(propagation.TraceContext{}),
	}
	ep := verbenatest.Open(t, nil)
	_, address := serve(t, ep, anyPort, &vgrpc.ServerConfig{StatsHandlers: []stats.Handler{otelgrpc.NewServerHandler(options...)}}, named("a").register)
	client := dial(t, ep, address, &vgrpc.ClientConfig{StatsHandlers: []stats.Handler{otelgrpc.NewClientHandler(options...)}})
	require.NoError(t, errorOf(whoAnswers(testContext(t), client)))

	require.Len(t, spans.Ended(), 2)
	served, called := spans.Ended()[0], spans.Ended()[1]
	assert.Equal(t, []trace.SpanKind{trace.SpanKindServer, trace.SpanKindClient}, []trace.SpanKind{served.SpanKind(), called.SpanKind()})
	assert.Equal(t, "grpc.testing.TestService/UnaryCall", served.Name())
	assert.Equal(t, called.SpanContext().SpanID(), served.Parent().SpanID())
}
