//go:build linux

package channel_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"

	"github.com/verbena-rdma/verbena/channel"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx := context.Background()
	ep := must(channel.Open(nil))
	defer ep.Close()
	ln := must(ep.Listen("127.0.0.1:0"))
	client := must(ep.Dial(ctx, ln.Addr().String()))
	server := must(ln.Accept(ctx))

	b := must(client.Alloc(ctx, 5))
	copy(b.Bytes(), "hello")
	check(client.SendMessage(ctx, []byte("greeting"), b))
	check(client.Close())

	m := must(server.Recv(ctx))
	fmt.Printf("%s: %s, over %s\n", m.Header(), m.Bytes(), server.Transport())
	m.Release()
	_, err := server.Recv(ctx)
	fmt.Println(err)
	// Output:
	// greeting: hello, over shm
	// EOF
}

func ExampleConn_Grant() {
	ctx := context.Background()
	ep := must(channel.Open(nil))
	defer ep.Close()
	ln := must(ep.Listen("127.0.0.1:0"))
	reader := must(ep.Dial(ctx, ln.Addr().String()))
	owner := must(ln.Accept(ctx))

	table := must(owner.Alloc(ctx, 11))
	defer table.Release()
	copy(table.Bytes(), "hello world")
	grant := must(owner.Grant(ctx, table, channel.AllowRead))
	check(owner.SendBytes(ctx, grant.Token()))

	token := must(reader.Recv(ctx))
	remote := must(reader.OpenGrant(ctx, token.Bytes()))
	token.Release()
	word := must(reader.Alloc(ctx, 5))
	defer word.Release()
	must(must(reader.ReadRemote(ctx, word, remote.Slice(6, 11))).Wait(ctx))
	fmt.Printf("%s\n", word.Bytes())

	check(grant.Revoke())
	// Output: world
}

func ExampleEndpoint_ListenStream() {
	ep := must(channel.Open(nil))
	defer ep.Close()
	ln := must(ep.ListenStream("127.0.0.1:0"))
	go http.Serve(ln, http.NotFoundHandler()) //nolint:errcheck // it ends when the endpoint closes

	client := http.Client{Transport: &http.Transport{DialContext: ep.DialContext}}
	response, err := client.Get("http://" + ln.Addr().String())
	check(err)
	defer response.Body.Close()
	fmt.Printf("%s", must(io.ReadAll(response.Body)))
	// Output: 404 page not found
}
