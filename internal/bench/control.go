package bench

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"
	"unicode"
)

const (
	// protocol opens every request and reply. Its number changes with their meaning.
	protocol = "verbena-bench/1"
	// maxLine bounds a request or a reply, each of which is a line of JSON.
	maxLine = 16 << 10
	// patience is how long either end waits for the first line.
	patience = 10 * time.Second
)

// A step is what a request asks of the server.
type step string

const (
	stepOpen      step = "open"      // open an endpoint for the job, and listen
	stepIdle      step = "idle"      // accept the idle connections
	stepActive    step = "active"    // accept the others, and answer on them
	stepUsage     step = "usage"     // read the counters
	stepFootprint step = "footprint" // read what the process holds
	stepClose     step = "close"     // close, along with the client
	stepBorrow    step = "borrow"    // in place of stepOpen: hand the connection to Server.Lend
)

type request struct {
	Protocol string `json:"protocol"`
	Step     step   `json:"step"`
	Job      Job    `json:"job,omitzero"`
}

type reply struct {
	Protocol  string    `json:"protocol"`
	Error     string    `json:"error,omitempty"`
	Port      int       `json:"port,omitempty"`
	Usage     Usage     `json:"usage,omitzero"`
	Footprint Footprint `json:"footprint,omitzero"`
}

var errStranger = errors.New(`the other end is not "verbena bench", "verbena doctor" or "verbena selftest" of this version`)

// A control is the connection on which a job is arranged.
type control struct {
	net.Conn
	lines *bufio.Reader
}

func newControl(conn net.Conn) control { return control{conn, bufio.NewReaderSize(conn, maxLine)} }

func (c control) ask(r request) error {
	r.Protocol = protocol
	return json.NewEncoder(c.Conn).Encode(r)
}

func (c control) tell(r reply, failure error) error {
	r.Protocol = protocol
	if failure != nil {
		r.Error = fmt.Sprintf("%.2000s", failure)
	}
	return json.NewEncoder(c.Conn).Encode(r)
}

func (c control) request() (r request, err error) {
	err = read(c, &r, &r.Protocol)
	return r, err
}

func (c control) reply() (r reply, err error) {
	err = read(c, &r, &r.Protocol)
	switch {
	case errors.Is(err, io.EOF):
		return r, errors.New("the server closed the control connection")
	case err == nil && r.Error != "":
		return r, &ServerError{strings.Map(printable, r.Error)}
	}
	return r, err
}

func read[T request | reply](c control, into *T, version *string) error {
	line, err := c.lines.ReadSlice('\n')
	if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
		return err
	}
	if json.Unmarshal(line, into) != nil || *version != protocol {
		return errStranger
	}
	return nil
}

func printable(r rune) rune {
	if unicode.IsPrint(r) {
		return r
	}
	return ' '
}

// A ServerError is a failure at the other end.
type ServerError struct{ Text string }

func (e *ServerError) Error() string { return "on the server: " + e.Text }
