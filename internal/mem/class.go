package mem

import "math/bits"

// Sizes are rounded up to a class: a power of two up to 64 KiB, and above that a sixteenth of one.
// A block of 4 KiB or more starts on a 4 KiB boundary.
const (
	minClassBits   = 8
	smallClassBits = 16
	stepBits       = 4
	smallClasses   = smallClassBits - minClassBits + 1
	maxClassBits   = 31
	classCount     = smallClasses + (maxClassBits-smallClassBits)<<stepBits

	// MaxBlock is the largest block.
	MaxBlock = 1<<maxClassBits - 1<<(maxClassBits-1-stepBits)
)

// hugePage is a size of huge page that Linux has for pages of 4, 16 and 64 KiB alike.
const hugePage = 2 << 20

func classOf(n int) int {
	width := bits.Len(uint(max(n, 1<<minClassBits) - 1))
	if width <= smallClassBits {
		return width - minClassBits
	}
	step := (n - 1) >> (width - 1 - stepBits) & (1<<stepBits - 1)
	return smallClasses + (width-smallClassBits-1)<<stepBits + step
}

func classSize(class int) int {
	if class < smallClasses {
		return 1 << (class + minClassBits)
	}
	class -= smallClasses
	base := 1 << (smallClassBits + class>>stepBits)
	return base + (class&(1<<stepBits-1)+1)*(base>>stepBits)
}

// roundUp rounds n up to a multiple of unit, which is a power of two.
func roundUp(n, unit int) int { return (n + unit - 1) &^ (unit - 1) }
