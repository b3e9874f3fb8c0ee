//go:build linux && cgo

package ibverbs

import (
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/driver"
)

type field struct {
	name         string
	offset, size uintptr
}

// layout lists a struct's fields under names that C and Go spell alike, and then its size.
func layout[T any]() (fields []field) {
	typ := reflect.TypeFor[T]()
	for i := range typ.NumField() {
		if f := typ.Field(i); f.Name != "_" {
			fields = append(fields, field{strings.ToLower(strings.ReplaceAll(f.Name, "_", "")), f.Offset, f.Type.Size()})
		}
	}
	return append(fields, field{size: typ.Size()})
}

func TestStructsThatCrossAsTheyAreHaveOneLayout(t *testing.T) {
	require.Equal(t, layout[driver.SGE](), layout[cSGE]())
	require.Equal(t, layout[driver.WC](), layout[cCompletion]())
}
