package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
)

// An httpWork is one kind of HTTP/1.1 request.
type httpWork struct {
	path      string
	download  int  // bytes of the reply to a GET; 0 for a POST of callSize bytes, which are echoed
	reconnect bool // for each request
}

var (
	httpEcho      = httpWork{path: "/echo"}
	httpReconnect = httpWork{path: "/echo", reconnect: true}
	httpBody      = httpWork{path: "/body", download: mib}
	httpFile      = httpWork{path: "/file", download: 16 * mib}
)

const (
	// idleConns lets each of the most callers that a row has keep its connection.
	idleConns = 64
	// maxReconnects bounds a measurement's connections, which each stay in TIME_WAIT for a minute.
	// Five runs on three networks make 18,000 with their warm-ups, and Linux has 28,232 ports.
	maxReconnects = 1000
)

// httpOn is stock net/http. The server is the same for every work.
func httpOn(n network, work httpWork) framework {
	f := framework{
		name:      "net/http on " + n.name,
		replySize: work.download,
		serve: func(ctx context.Context, announce func(net.Addr)) error {
			file, err := writeContent(httpFile.download)
			if err != nil {
				return err
			}
			defer os.Remove(file)
			server := &http.Server{Handler: httpHandler(file)}
			context.AfterFunc(ctx, func() { server.Close() })
			return n.serve(ctx, announce, server.Serve)
		},
		dial: func(_ context.Context, address string) (caller, func() error, error) {
			return n.client(func(dial dialFunc) (caller, func() error, error) {
				client := &http.Client{Transport: &http.Transport{
					DialContext: dial, MaxIdleConnsPerHost: idleConns, DisableKeepAlives: work.reconnect,
				}}
				return work.caller(client, address), func() error { client.CloseIdleConnections(); return nil }, nil
			})
		},
	}
	if work.reconnect {
		f.maxCalls = maxReconnects
	}
	return f
}

// httpHandler ignores the errors of its writes, since the client checks what arrives.
func httpHandler(file string) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc(httpEcho.path, func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		_, _ = w.Write(body)
	})
	mux.HandleFunc(httpBody.path, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(httpBody.download))
		_, _ = w.Write(content(0, httpBody.download))
	})
	mux.HandleFunc(httpFile.path, func(w http.ResponseWriter, r *http.Request) {
		http.ServeFile(w, r, file) // by sendfile, on TCP
	})
	return mux
}

func (w httpWork) caller(client *http.Client, address string) caller {
	url := "http://" + address + w.path
	return func(ctx context.Context, number uint64) error {
		request, err := w.request(ctx, url, number)
		if err != nil {
			return err
		}
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return fmt.Errorf("call %d got the status %s", number, response.Status)
		}
		return w.check(response.Body, number)
	}
}

func (w httpWork) request(ctx context.Context, url string, number uint64) (*http.Request, error) {
	if w.download > 0 {
		return http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	}
	body := make([]byte, callSize)
	binary.LittleEndian.PutUint64(body, number)
	return http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
}

// check reads a reply to its end, which frees the connection for the next request.
func (w httpWork) check(body io.Reader, number uint64) error {
	if w.download == 0 {
		reply, err := io.ReadAll(body)
		if err != nil {
			return err
		}
		return checkReply(reply, number)
	}
	n, err := io.Copy(new(contentChecker), body)
	if err == nil && n != int64(w.download) {
		return fmt.Errorf("call %d got %d bytes, not %d", number, n, w.download)
	}
	return err
}
