package vgrpc

import (
	"context"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/verbena-rdma/verbena/rpc"
)

// A credentialRequest is what a call tells its credentials.
type credentialRequest struct {
	credentials.RequestInfo
	authority string
}

// appendFields asks credentials for their metadata. An error of theirs that is not a status gets the code given.
func (r credentialRequest) appendFields(ctx context.Context, fields rpc.Metadata, from credentials.PerRPCCredentials, code codes.Code) (rpc.Metadata, error) {
	if from.RequireTransportSecurity() && credentials.CheckSecurityLevel(r.AuthInfo, credentials.PrivacyAndIntegrity) != nil {
		return nil, status.Error(codes.Unauthenticated, "vgrpc: the credentials need an encrypted connection, which is one "+
			"on the tcp transport with TLS; set ClientConfig.AllowUnencryptedCredentials if this network is trusted")
	}
	service := r.Method
	if slash := strings.LastIndex(service, "/"); slash >= 0 {
		service = service[:slash]
	}
	audience := "https://" + strings.TrimSuffix(r.authority, ":443") + service
	given, err := from.GetRequestMetadata(credentials.NewContextWithRequestInfo(ctx, r.RequestInfo), audience)
	if err != nil {
		return nil, credentialError(err, code)
	}
	for key, value := range given {
		fields = append(fields, rpc.Field{Key: strings.ToLower(key), Value: value})
	}
	return fields, nil
}

// credentialError keeps credentials from giving a code that a caller would take for the service's answer.
func credentialError(err error, code codes.Code) error {
	st, isStatus := status.FromError(err)
	switch st.Code() {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.Aborted, codes.OutOfRange, codes.DataLoss:
		return status.Errorf(codes.Internal, "transport: received per-RPC creds error with illegal status: %v", err)
	}
	if isStatus {
		return err
	}
	return status.Errorf(code, "transport: per-RPC creds failed due to error: %v", err)
}

// trusting has credentials take any connection for an encrypted one. Some check that for themselves.
type trusting struct{ credentials.PerRPCCredentials }

func (trusting) RequireTransportSecurity() bool { return false }

func (t trusting) GetRequestMetadata(ctx context.Context, uri ...string) (map[string]string, error) {
	info, _ := credentials.RequestInfoFromContext(ctx)
	encrypted := credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity}
	if tlsInfo, ok := info.AuthInfo.(credentials.TLSInfo); ok {
		tlsInfo.CommonAuthInfo = encrypted
		info.AuthInfo = tlsInfo
	} else {
		info.AuthInfo = insecureInfo{encrypted}
	}
	return t.PerRPCCredentials.GetRequestMetadata(credentials.NewContextWithRequestInfo(ctx, info), uri...)
}
