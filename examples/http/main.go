// Http runs a stock net/http server and client over Verbena. Only the listener and the dialer differ
// from a program on TCP.
//
//	go run ./examples/http -size 268435456
//
// The client uploads that many bytes and downloads as many, and checks both.
package main

import (
	"context"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"net/http/httptrace"
	"os"
	"strconv"
	"time"

	"github.com/verbena-rdma/verbena/channel"
)

// noise is the same bytes each time, so that either side knows what to expect.
func noise(size int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), size) }

func digest(r io.Reader) (string, error) {
	sum := crc32.NewIEEE()
	n, err := io.Copy(sum, r)
	return fmt.Sprintf("%d bytes with CRC %08x", n, sum.Sum32()), err
}

func routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /digest", func(w http.ResponseWriter, r *http.Request) {
		text, err := digest(r.Body)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		fmt.Fprint(w, text)
	})
	mux.HandleFunc("GET /noise/{size}", func(w http.ResponseWriter, r *http.Request) {
		size, err := strconv.ParseInt(r.PathValue("size"), 10, 64)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		w.Header().Set("Content-Length", r.PathValue("size"))
		_, _ = io.Copy(w, noise(size)) // the client sees a short body
	})
	return mux
}

func run(ctx context.Context, size int64, out io.Writer) error {
	ep, err := channel.Open(nil)
	if err != nil {
		return err
	}
	defer ep.Close()

	ln, err := ep.ListenStream("127.0.0.1:0") // in place of net.Listen
	if err != nil {
		return err
	}
	server := &http.Server{Handler: routes(), ReadHeaderTimeout: time.Minute}
	go server.Serve(ln) //nolint:errcheck // it returns ErrServerClosed
	defer server.Close()

	client := &http.Client{Transport: &http.Transport{DialContext: ep.DialContext}} // in place of net.Dialer's
	defer client.CloseIdleConnections()
	return exchange(ctx, client, "http://"+ln.Addr().String(), size, out)
}

func exchange(ctx context.Context, client *http.Client, url string, size int64, out io.Writer) error {
	var transport channel.Transport
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) {
		if stream, ok := got.Conn.(*channel.Stream); ok {
			transport = stream.Transport()
		}
	}})
	want, err := digest(noise(size))
	if err != nil {
		return err
	}
	check := func(method, path string, body io.Reader, read func(io.Reader) (string, error)) error {
		request, err := http.NewRequestWithContext(ctx, method, url+path, body)
		if err != nil {
			return err
		}
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		got, err := read(response.Body)
		if err != nil {
			return err
		}
		if got != want {
			return fmt.Errorf("%s %s: %s: got %s, want %s", method, path, response.Status, got, want)
		}
		_, err = fmt.Fprintf(out, "%s over %s: %s\n", method, transport, got)
		return err
	}
	if err := check(http.MethodPost, "/digest", noise(size), readText); err != nil {
		return err
	}
	return check(http.MethodGet, fmt.Sprint("/noise/", size), nil, digest)
}

func readText(r io.Reader) (string, error) {
	text, err := io.ReadAll(r)
	return string(text), err
}

func main() {
	size := flag.Int64("size", 16<<20, "how many `bytes` to send each way")
	flag.Parse()
	if err := run(context.Background(), *size, os.Stdout); err != nil {
		log.Fatal(err)
	}
}
