//go:build linux

package verbenaprom_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/verbena-rdma/verbena/channel"
	verbenaprom "github.com/verbena-rdma/verbena/prometheus"
)

func ExampleNewCollector() {
	ep, err := channel.Open(nil)
	if err != nil {
		log.Fatal(err)
	}
	defer ep.Close()

	registry := prometheus.NewRegistry()
	registry.MustRegister(verbenaprom.NewCollector(ep))
	metrics := promhttp.HandlerFor(registry, promhttp.HandlerOpts{}) // serve this at /metrics

	page := httptest.NewRecorder()
	metrics.ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for line := range strings.Lines(page.Body.String()) {
		if strings.HasPrefix(line, "verbena_connections{") {
			fmt.Print(line)
		}
	}
	// Output:
	// verbena_connections{transport="rdma"} 0
	// verbena_connections{transport="shm"} 0
	// verbena_connections{transport="tcp"} 0
}
