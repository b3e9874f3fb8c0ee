package main

import (
	"fmt"
	"go/format"
	"go/types"
	"maps"
	"slices"
	"strings"

	"golang.org/x/tools/txtar"
)

// opaque is a package whose types users may pass along, and must not look into.
const opaque = "/internal/hooks"

// An outliner collects the declarations that a module's users can reach.
type outliner struct{ files map[string]*file }

// A file is the outline of one package.
type file struct {
	*outliner
	pkg          *types.Package
	imports      map[string]bool
	declarations map[string]string
}

// outline gives a file for each package that has something public, named by its import path.
func outline(folder string) (*txtar.Archive, error) {
	loaded, err := load(folder, "./...")
	if err != nil {
		return nil, err
	}
	o := &outliner{map[string]*file{}}
	for _, p := range loaded {
		o.files[p.PkgPath] = &file{o, p.Types, map[string]bool{}, map[string]string{}}
	}
	for _, p := range loaded {
		if p.Name == "main" || strings.Contains(p.PkgPath+"/", "/internal/") {
			continue
		}
		for _, name := range p.Types.Scope().Names() {
			if object := p.Types.Scope().Lookup(name); object.Exported() {
				o.reach(object)
			}
		}
	}
	archive := &txtar.Archive{Comment: []byte("The public API, written by make api-update.\n\n")}
	for _, path := range slices.Sorted(maps.Keys(o.files)) {
		if f := o.files[path]; len(f.declarations) > 0 {
			source, err := f.source()
			if err != nil {
				return nil, fmt.Errorf("outline of %s: %w", path, err)
			}
			archive.Files = append(archive.Files, txtar.File{Name: path, Data: source})
		}
	}
	return archive, nil
}

func (o *outliner) reach(object types.Object) {
	if object.Pkg() == nil || o.files[object.Pkg().Path()] == nil {
		return
	}
	f := o.files[object.Pkg().Path()]
	if _, seen := f.declarations[object.Name()]; !seen {
		f.declarations[object.Name()] = "" // a type may refer to itself
		f.declarations[object.Name()] = f.declare(object)
	}
}

// reachFrom reaches every named type that the text of t mentions.
func (o *outliner) reachFrom(t types.Type) {
	switch t := t.(type) {
	case interface { // a named type or an alias
		Obj() *types.TypeName
		TypeArgs() *types.TypeList
	}:
		o.reach(t.Obj())
		for argument := range t.TypeArgs().Types() {
			o.reachFrom(argument)
		}
	case *types.Map:
		o.reachFrom(t.Key())
		o.reachFrom(t.Elem())
	case interface{ Elem() types.Type }:
		o.reachFrom(t.Elem())
	case *types.Signature:
		for _, v := range slices.AppendSeq(slices.Collect(t.Params().Variables()), t.Results().Variables()) {
			o.reachFrom(v.Type())
		}
		for parameter := range t.TypeParams().TypeParams() {
			o.reachFrom(parameter.Constraint())
		}
	case *types.Struct:
		for field := range t.Fields() {
			o.reachFrom(field.Type())
		}
	case *types.Interface:
		for method := range t.ExplicitMethods() {
			o.reachFrom(method.Type())
		}
		for embedded := range t.EmbeddedTypes() {
			o.reachFrom(embedded)
		}
	case *types.Union:
		for term := range t.Terms() {
			o.reachFrom(term.Type())
		}
	}
}

func (f *file) text(t types.Type) string {
	f.reachFrom(t)
	return types.TypeString(t, func(p *types.Package) string {
		if p.Path() == f.pkg.Path() {
			return ""
		}
		f.imports[p.Path()] = true
		return p.Name()
	})
}

func (f *file) signature(function *types.Func) string {
	return function.Name() + strings.TrimPrefix(f.text(function.Type()), "func")
}

func (f *file) declare(object types.Object) string {
	name := object.Name()
	switch object := object.(type) {
	case *types.Const:
		kind := ""
		if basic, ok := object.Type().(*types.Basic); !ok || basic.Info()&types.IsUntyped == 0 {
			kind = f.text(object.Type())
		}
		return fmt.Sprintf("const %s %s = %s", name, kind, object.Val().ExactString())
	case *types.Var:
		return fmt.Sprintf("var %s %s", name, f.text(object.Type()))
	case *types.Func:
		return "func " + f.signature(object)
	}
	if alias, ok := object.Type().(*types.Alias); ok {
		parameters, _ := f.typeParameters(alias.TypeParams())
		return fmt.Sprintf("type %s%s = %s", name, parameters, f.text(alias.Rhs()))
	}
	if strings.HasSuffix(f.pkg.Path(), opaque) {
		return fmt.Sprintf("type %s struct{}", name)
	}
	named, _ := object.Type().(*types.Named)
	parameters, arguments := f.typeParameters(named.TypeParams())
	var methods []string
	for method := range named.Methods() {
		if method.Exported() {
			receiver := name + arguments
			if _, ok := method.Signature().Recv().Type().(*types.Pointer); ok {
				receiver = "*" + receiver
			}
			methods = append(methods, fmt.Sprintf("\nfunc (%s) %s", receiver, f.signature(method)))
		}
	}
	slices.Sort(methods)
	return fmt.Sprintf("type %s%s %s%s", name, parameters, f.underlying(named), strings.Join(methods, ""))
}

func (f *file) typeParameters(list *types.TypeParamList) (declared, used string) {
	if list.Len() == 0 {
		return "", ""
	}
	for parameter := range list.TypeParams() {
		declared += parameter.Obj().Name() + " " + f.text(parameter.Constraint()) + ","
		used += parameter.Obj().Name() + ","
	}
	return "[" + declared + "]", "[" + used + "]"
}

// underlying keeps of a struct's hidden fields only what they promote, and whether they compare.
func (f *file) underlying(named *types.Named) string {
	structure, ok := named.Underlying().(*types.Struct)
	if !ok {
		return f.text(named.Underlying())
	}
	var fields, hidden string
	for field := range structure.Fields() {
		switch {
		case field.Embedded():
			fields += f.text(field.Type()) + "\n"
		case field.Exported():
			fields += field.Name() + " " + f.text(field.Type()) + "\n"
		case !types.Comparable(field.Type()):
			hidden = "_ func()\n"
		case hidden == "":
			hidden = "_ struct{}\n"
		}
	}
	return "struct {\n" + fields + hidden + "}"
}

func (f *file) source() ([]byte, error) {
	var source strings.Builder
	fmt.Fprintf(&source, "package %s\n\n", f.pkg.Name())
	for _, path := range slices.Sorted(maps.Keys(f.imports)) {
		fmt.Fprintf(&source, "import %q\n", path)
	}
	for _, name := range slices.Sorted(maps.Keys(f.declarations)) {
		fmt.Fprintln(&source, f.declarations[name])
	}
	return format.Source([]byte(source.String()))
}
