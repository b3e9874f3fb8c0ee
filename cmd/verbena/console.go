package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
)

// A console is where a command writes: reports on standard output, and all else on standard error.
type console struct {
	stdout, stderr io.Writer
	json           bool
	colour         bool // of reports
	live           bool // whether progress is shown
	showing        bool
}

func newConsole(stdout, stderr io.Writer) *console {
	return &console{
		stdout: stdout, stderr: stderr,
		colour: isTerminal(stdout) && os.Getenv("NO_COLOR") == "",
		live:   isTerminal(stderr),
	}
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && os.Getenv("TERM") != "dumb" && hasTermios(file)
}

// progress replaces the line that says what is going on. Empty text erases it.
func (c *console) progress(text string) {
	if c.live && (c.showing || text != "") {
		fmt.Fprint(c.stderr, "\r\x1b[K", text)
		c.showing = text != ""
	}
}

// A style is a terminal's code for a colour or a weight.
type style int

const (
	bold   style = 1
	faint  style = 2
	red    style = 31
	green  style = 32
	yellow style = 33
)

func (s style) paint(text string, colour bool) string {
	if !colour {
		return text
	}
	return fmt.Sprintf("\x1b[%dm%s\x1b[0m", s, text)
}

// A report is what a command found. Its JSON form is stable.
type report interface {
	print(w io.Writer, colour bool)
}

func (c *console) show(r report) error {
	c.progress("")
	if c.json {
		encoder := json.NewEncoder(c.stdout)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(r)
	}
	buffered := bufio.NewWriter(c.stdout)
	r.print(buffered, c.colour)
	return buffered.Flush()
}
