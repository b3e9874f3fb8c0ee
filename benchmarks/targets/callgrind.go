package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// callgrindFlags make a profile that readProfile can read.
func callgrindFlags(output string) []string {
	return []string{
		"valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", "--collect-bus=yes", "--collect-systime=yes",
		"--compress-strings=no", "--compress-pos=no", "--vgdb=no", "--fair-sched=yes", "--callgrind-out-file=" + output,
	}
}

// A tally is what one process executed, on all of its threads.
type tally struct {
	instructions, locked int64 // of the program: the library, Go's runtime and the loop that calls them
	outside              int64 // instructions in shared libraries, which are the model and libc
	syscalls, clockReads int64
}

// add charges the tally with the costs of one function.
func (t *tally) add(inProgram bool, function string, instructions, locked, syscalls int64) {
	named := func(parts ...string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(function, part) })
	}
	switch {
	case named("main.uncounted", "runtime.usleep"): // taking turns, and the naps of the runtime's monitor
		return
	case inProgram:
		t.instructions += instructions
		t.locked += locked
	default:
		t.outside += instructions
	}
	switch {
	case named("runtime.nanotime", "time.now"): // system calls only under valgrind, which hides the vDSO
		t.clockReads += syscalls
	case !inProgram && named("clock_gettime", "write"): // the model's clock, and its stand-in for an interrupt
	default:
		t.syscalls += syscalls
	}
}

// readProfile adds up callgrind's output for a program.
func readProfile(text, program string) (t tally, err error) {
	var events []string
	var object, function string
	inclusive := false // the next line has the cost of a call, which its callee has too
	for line := range strings.Lines(text) {
		line = strings.TrimSpace(line)
		key, value, _ := strings.Cut(line, "=")
		switch {
		case strings.HasPrefix(line, "events:"):
			events = strings.Fields(line) // the first stands for the position
		case key == "ob":
			object = value
		case key == "fn":
			function = value
		case key == "calls":
			inclusive = true
		case line == "" || line[0] < '0' || line[0] > '9':
		case inclusive:
			inclusive = false
		default:
			costs := make(map[string]int64)
			for i, field := range strings.Fields(line) {
				n, err := strconv.ParseInt(field, 10, 64)
				if err != nil || i >= len(events) {
					return t, fmt.Errorf("callgrind wrote the unexpected line %q", line)
				}
				costs[events[i]] = n
			}
			t.add(object == program, function, costs["Ir"], costs["Ge"], costs["sysCount"])
		}
	}
	if !slices.Contains(events, "Ge") || !slices.Contains(events, "sysCount") || t.instructions == 0 {
		return t, errors.New("callgrind's profile lacks the program's counts")
	}
	return t, nil
}
