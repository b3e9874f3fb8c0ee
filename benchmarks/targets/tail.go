package main

import (
	"bytes"
	"regexp"
	"strings"
)

// crashReport matches the first line that the Go runtime prints when a process crashes.
var crashReport = regexp.MustCompile(`panic: |fatal error: |SIG[A-Z]+: `)

// tail is the part of a process's output that says why it failed. A crash report has its cause at the top, and
// may never come again, so it is kept whole.
func tail(output *bytes.Buffer) string {
	text := strings.Join(strings.Fields(strings.ReplaceAll(output.String(), "--", "")), " ")
	if at := crashReport.FindStringIndex(text); at != nil {
		return text[at[0]:]
	}
	return text[max(len(text)-200, 0):]
}
