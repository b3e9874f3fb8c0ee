// Package units reads sizes as people type them, and writes quantities as people read them.
package units

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

var shifts = map[string]int{
	"": 0, "b": 0,
	"k": 10, "kb": 10, "ki": 10, "kib": 10,
	"m": 20, "mb": 20, "mi": 20, "mib": 20,
	"g": 30, "gb": 30, "gi": 30, "gib": 30,
}

// ParseSize reads a count of bytes such as 4096, 64k, 64KiB or "1.5 MiB". Every unit is a power of
// 1024, as it is to perftest.
func ParseSize(text string) (int, error) {
	lower := strings.ToLower(strings.TrimSpace(text))
	unit := strings.TrimLeft(lower, "0123456789.")
	number, err := strconv.ParseFloat(strings.TrimSuffix(lower, unit), 64)
	shift, known := shifts[strings.TrimSpace(unit)]
	size := math.Ldexp(number, shift)
	if err != nil || !known || size != math.Trunc(size) || size > min(math.MaxInt, 1<<53) {
		return 0, fmt.Errorf("invalid size %q: want a whole number of bytes, as in 4096, 64k, 64KiB, 1.5MiB or 1G", text)
	}
	return int(size), nil
}

// Size writes a count of bytes exactly, in the largest unit that divides it, as in "64KiB".
func Size(bytes int) string {
	names := []string{"B", "KiB", "MiB", "GiB"}
	for len(names) > 1 && bytes != 0 && bytes%1024 == 0 {
		bytes, names = bytes/1024, names[1:]
	}
	return strconv.Itoa(bytes) + names[0]
}

// Nanoseconds writes a time to three digits, as in "1.25 µs".
func Nanoseconds(ns float64) string { return scale(ns, []string{"ns", "µs", "ms", "s"}) }

// Scaled writes a quantity to three digits with a decimal prefix, as in "8.31 GB/s".
func Scaled(value float64, unit string) string {
	return scale(value, []string{unit, "k" + unit, "M" + unit, "G" + unit, "T" + unit})
}

func scale(value float64, names []string) string {
	for len(names) > 1 && math.Abs(value) >= 999.5 {
		value, names = value/1000, names[1:]
	}
	decimals := 0
	if math.Abs(value) < 9.995 {
		decimals = 2
	} else if math.Abs(value) < 99.95 {
		decimals = 1
	}
	return strconv.FormatFloat(value, 'f', decimals, 64) + " " + names[0]
}
