package main

import (
	"bytes"
	"strings"
	"testing"
)

func TestTailKeepsAWholeCrashReport(t *testing.T) {
	stack := strings.Repeat(" main.frame()", 100)
	for _, cause := range []string{
		"panic: runtime error: integer divide by zero",
		"fatal error: concurrent map writes",
		"SIGSEGV: segmentation violation",
	} {
		if got := tail(bytes.NewBufferString("listening\n" + cause + stack)); got != cause+stack {
			t.Errorf("tail = %q, want all from %q on", got, cause)
		}
	}
}

func TestTailKeepsTheEndOfOtherOutput(t *testing.T) {
	output := strings.Repeat("progress\n", 100) + "no device"
	if got := tail(bytes.NewBufferString(output)); !strings.HasSuffix(got, "no device") || len(got) > len(output)/2 {
		t.Errorf("tail = %q, want only the end", got)
	}
}
