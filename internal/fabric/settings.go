package fabric

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
)

// Settings are what a fabric's operator chooses.
type Settings struct {
	TrafficClass, ServiceLevel uint8
	Restriction
}

// FromEnvironment fills each field that is zero from its variable. A variable that is refused leaves its field alone.
func (s Settings) FromEnvironment() (Settings, error) {
	err := errors.Join(
		fillNumber(&s.TrafficClass, "VERBENA_TRAFFIC_CLASS", math.MaxUint8),
		fillNumber(&s.ServiceLevel, "VERBENA_SERVICE_LEVEL", 15),
		s.readGIDIndex(), s.readPKey())
	return s, err
}

func (s *Settings) readGIDIndex() error {
	if s.GIDIndex != nil {
		if s.GIDIndex = new(*s.GIDIndex); *s.GIDIndex < 0 || *s.GIDIndex > maxGIDIndex { // the caller keeps its own
			return fmt.Errorf("the GIDIndex is %d: use 0 to %d, or nil for the default", *s.GIDIndex, maxGIDIndex)
		}
		return nil
	}
	index, set, err := numberIn("VERBENA_GID_INDEX", maxGIDIndex)
	if set {
		s.GIDIndex = new(int(index))
	}
	return err
}

// readPKey refuses a key such as 8001, which tools print in hexadecimal and which is also a decimal number.
func (s *Settings) readPKey() error {
	const variable, forms = "VERBENA_PKEY", "use a key in hexadecimal, such as 0x8001, or auto"
	source, key := "PKey", s.PKey
	if key == 0 {
		text := strings.TrimSpace(os.Getenv(variable))
		n, set, err := numberIn(variable, math.MaxUint16)
		if err != nil || n > 9 && !strings.HasPrefix(strings.ToLower(text), "0x") {
			return fmt.Errorf("%s: invalid partition key %q: %s", variable, text, forms)
		} else if !set {
			return nil
		}
		source, key = variable, uint16(n)
	}
	if partition(key) == 0 {
		return fmt.Errorf("%s: %#04x names no partition: %s", source, key, forms)
	}
	s.PKey = key
	return nil
}

// fillNumber gives a field that is zero the value of a variable.
func fillNumber(field *uint8, variable string, most uint64) error {
	if *field != 0 {
		return nil
	}
	n, _, err := numberIn(variable, most)
	*field = uint8(n)
	return err
}

// numberIn reads a variable as decimal, also with leading zeros, or as hexadecimal after 0x. One that is blank
// or "auto" is not set.
func numberIn(variable string, most uint64) (n uint64, set bool, err error) {
	text := strings.TrimSpace(os.Getenv(variable))
	if text == "" || strings.EqualFold(text, "auto") {
		return 0, false, nil
	}
	base := 10
	digits, hex := strings.CutPrefix(strings.ToLower(text), "0x")
	if hex {
		base = 16
	}
	if n, err = strconv.ParseUint(digits, base, 64); err != nil || n > most {
		return 0, false, fmt.Errorf("%s: invalid number %q: use 0 to %d, or 0x0 to %#x", variable, text, most, most)
	}
	return n, true, nil
}
