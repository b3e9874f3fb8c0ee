// Package benchmarks measures Verbena beside Go's TCP, between two processes:
//
//	go test -run '^$' -bench . -count 10 ./benchmarks > new.txt
//	benchstat -col /on new.txt
//
// An operation is one message or round trip. The usual allocation columns are the client's, and
// peer-allocs/op is the server's; cpu-ns/op is the processor time of both. The columns named
// host measure the machine alone. The transports are shm and tcp, unless VERBENA_TRANSPORT names
// one, such as rdma. With -short, the longest series stop early.
//
// The folder targets has the program behind "make bench", which adds C programs to the comparison.
package benchmarks
