package vgrpc

import (
	"cmp"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/stats"
)

// ClientConfig configures a Client. Nil and the zero value work. Each field holds for ordinary gRPC
// servers too, if the client falls back to them.
type ClientConfig struct {
	// The first interceptor is the outermost. The *grpc.ClientConn that it is given tells the target, and
	// passes calls on to this client.
	UnaryInterceptors  []grpc.UnaryClientInterceptor
	StreamInterceptors []grpc.StreamClientInterceptor
	StatsHandlers      []stats.Handler
	// CallOptions go before those of each call.
	CallOptions []grpc.CallOption

	// Credentials add their metadata to each call.
	Credentials []credentials.PerRPCCredentials
	// AllowUnencryptedCredentials sends credentials that demand an encrypted connection on any. Only the
	// tcp transport encrypts data, and only with TLS, so they are otherwise refused on shm and rdma.
	AllowUnencryptedCredentials bool

	// Authority is the server's name as handlers and credentials see it, and what its certificate must name.
	// The default is the address.
	Authority string
	// UserAgent goes before gRPC's own.
	UserAgent string

	// Fallback, if it is not empty, has the client use ordinary gRPC with a server that is not Verbena's.
	// It must have grpc.WithTransportCredentials, and may have HTTP/2's own settings. It is tried whenever
	// the peer does not greet as Verbena's, so it should be as secure as the dialer.
	Fallback []grpc.DialOption
	// Resolver looks up names. The default is net.DefaultResolver.
	Resolver *net.Resolver
	// Logger is told when a server comes up, on which transport, and when it goes down. Nil is silent.
	Logger *slog.Logger
}

func (c *ClientConfig) withDefaults(t target) (ClientConfig, error) {
	config := *cmp.Or(c, &ClientConfig{})
	err := cmp.Or(
		refuseNil("UnaryInterceptors", config.UnaryInterceptors, func(i grpc.UnaryClientInterceptor) bool { return i == nil }),
		refuseNil("StreamInterceptors", config.StreamInterceptors, func(i grpc.StreamClientInterceptor) bool { return i == nil }),
		refuseNil("StatsHandlers", config.StatsHandlers, isNil), refuseNil("CallOptions", config.CallOptions, isNil),
		refuseNil("Credentials", config.Credentials, isNil), refuseNil("Fallback", config.Fallback, isNil),
	)
	if err != nil {
		return config, err
	}
	if err := new(callOptions).parse(config.CallOptions); err != nil {
		return config, fmt.Errorf("vgrpc: CallOptions: %w", err)
	}
	config.Credentials = slices.Clone(config.Credentials)
	for i, given := range config.Credentials {
		config.Credentials[i] = config.guard(given)
	}
	config.Resolver = cmp.Or(config.Resolver, net.DefaultResolver)
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	if len(config.Fallback) > 0 {
		trial, err := config.dialPlain(t.addresses[0], t.addresses[0]) // which connects only when it is used
		if err != nil {
			return config, fmt.Errorf("vgrpc: Fallback: %w", err)
		}
		_ = trial.Close() // only a second Close fails
	}
	return config, nil
}

// guard applies AllowUnencryptedCredentials.
func (c *ClientConfig) guard(given credentials.PerRPCCredentials) credentials.PerRPCCredentials {
	if c.AllowUnencryptedCredentials {
		return trusting{given}
	}
	return given
}

func (c *ClientConfig) userAgent() string {
	return strings.TrimSpace(c.UserAgent + " grpc-go/" + grpc.Version)
}

// dialPlain makes the client of an ordinary server. Interceptors and call options are applied before a call gets there.
func (c *ClientConfig) dialPlain(address, authority string) (*grpc.ClientConn, error) {
	var options []grpc.DialOption
	if c.Authority != "" {
		options = append(options, grpc.WithAuthority(c.Authority))
	}
	if c.UserAgent != "" {
		options = append(options, grpc.WithUserAgent(c.UserAgent))
	}
	for _, handler := range c.StatsHandlers {
		options = append(options, grpc.WithStatsHandler(handler))
	}
	for _, given := range c.Credentials {
		options = append(options, grpc.WithPerRPCCredentials(given))
	}
	// The target has the name that the user gave, which is what TLS checks, and resolves to the one address.
	resolved := manual.NewBuilderWithScheme("vgrpc")
	resolved.InitialState(resolver.State{Addresses: []resolver.Address{{Addr: address}}})
	return grpc.NewClient("vgrpc:///"+url.PathEscape(authority), slices.Concat(options, c.Fallback, []grpc.DialOption{grpc.WithResolvers(resolved)})...)
}
