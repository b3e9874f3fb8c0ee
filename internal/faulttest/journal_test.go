//go:build linux

package faulttest

import (
	"bytes"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A signal wakes one waiter, and remembers a call that finds none.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// await tries a condition again each time that the signal is raised.
func (s signal) await(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for limit := time.After(hang); !holds(); {
		select {
		case <-s:
		case <-limit:
			require.FailNow(t, "still waiting until "+what)
		}
	}
}

// A journal keeps an endpoint's log, raises its signal at each record, and prints it when the test ends.
type journal struct {
	signal
	mu   sync.Mutex
	text []byte
}

func newJournal(t *testing.T) *journal {
	j := &journal{signal: newSignal()}
	t.Cleanup(func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		t.Logf("the endpoint's log:\n%s", j.text)
	})
	return j
}

func (j *journal) logger() *slog.Logger { return slog.New(slog.NewTextHandler(j, nil)) }

func (j *journal) Write(record []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.text = append(j.text, record...)
	j.raise()
	return len(record), nil
}

func (j *journal) has(text string) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return bytes.Contains(j.text, []byte(text))
}
