package channel

import (
	"fmt"
	"strings"
	"unicode"
)

// disabled is Config.Disable, once it has been read.
type disabled struct{ srq, windows, inline, relaxedOrdering, rails bool }

func parseDisabled(list string) (d disabled, err error) {
	list = strings.NewReplacer("relaxed-", "relaxed", "relaxed_", "relaxed", "relaxed ", "relaxed").Replace(strings.ToLower(list))
	for name := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' || r == ';' || unicode.IsSpace(r) }) {
		switch name {
		case "srq":
			d.srq = true
		case "windows":
			d.windows = true
		case "inline":
			d.inline = true
		case "relaxedordering":
			d.relaxedOrdering = true
		case "rails":
			d.rails = true
		default:
			return disabled{}, fmt.Errorf("unknown feature %q: list any of srq, windows, inline, relaxed-ordering and rails", name)
		}
	}
	return d, nil
}
