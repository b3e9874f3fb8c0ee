module github.com/verbena-rdma/verbena/examples/grpc

go 1.26.0

replace (
	github.com/verbena-rdma/verbena => ../..
	github.com/verbena-rdma/verbena/vgrpc => ../../vgrpc
)

require (
	github.com/stretchr/testify v1.12.1
	github.com/verbena-rdma/verbena v0.0.0
	github.com/verbena-rdma/verbena/vgrpc v0.0.0
	go.uber.org/goleak v1.3.0
	google.golang.org/grpc v1.85.0
	google.golang.org/protobuf v1.36.12
)

require (
	github.com/panjf2000/ants/v2 v2.12.1 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
	golang.org/x/net v0.64.0 // indirect
	golang.org/x/sync v0.25.0 // indirect
	golang.org/x/sys v0.50.0 // indirect
	golang.org/x/text v0.44.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260928230214-8a89bd6388cc // indirect
)
