// Package names prints enumerations and sets of bits.
package names

import (
	"fmt"
	"strings"
)

// OfBits lists the names of the bits that are set, and gives any others as a number.
func OfBits(bits uint32, names []string) string {
	var set []string
	for i, name := range names {
		if bits&(1<<i) != 0 && name != "" {
			set = append(set, name)
			bits &^= 1 << i
		}
	}
	if bits != 0 {
		set = append(set, fmt.Sprintf("%#x", bits))
	}
	if set == nil {
		return "none"
	}
	return strings.Join(set, ", ")
}

// OfValue gives the name at a value's index, or else says that it is unknown.
func OfValue[T ~uint8 | ~uint32](value T, names []string) string {
	if uint64(value) < uint64(len(names)) && names[value] != "" {
		return names[value]
	}
	return fmt.Sprintf("unknown (%d)", uint32(value))
}
