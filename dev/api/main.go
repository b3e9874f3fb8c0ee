// Api compares the public API of modules with committed baselines, by apidiff's rules.
//
//	api [-update] FOLDER=BASELINE...
//
// A baseline is Go declarations without bodies, so a change to it can be reviewed. It also has the
// internal types that the API exposes, such as by an alias, which apidiff by itself would compare
// only by name. An addition fails the check too, since it is unprotected until it is recorded.
package main

import (
	"errors"
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"
	"golang.org/x/tools/txtar"
)

func main() {
	update := flag.Bool("update", false, "rewrite the baselines")
	flag.Parse()
	var err error
	if flag.NArg() == 0 {
		err = errors.New("usage: api [-update] FOLDER=BASELINE...") //nolint:revive,staticcheck // a usage line
	}
	for _, arg := range flag.Args() {
		folder, baseline, _ := strings.Cut(arg, "=")
		err = errors.Join(err, run(folder, baseline, *update))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(folder, baseline string, update bool) error {
	current, err := outline(folder)
	if err != nil {
		return err
	}
	if update {
		return os.WriteFile(baseline, txtar.Format(current), 0o666)
	}
	recorded, err := txtar.ParseFile(baseline)
	if err != nil {
		return err
	}
	before, err := typeCheck(folder, recorded)
	if err != nil {
		return fmt.Errorf("%s: %w", baseline, err)
	}
	after, err := typeCheck(folder, current)
	if err != nil {
		return err
	}
	report := apidiff.ModuleChanges(before, after)
	if len(report.Changes) > 0 {
		return fmt.Errorf("the API differs from %s. If that is meant, run make api-update.\n%s", baseline, report)
	}
	return nil
}

// load takes the API as it is on linux/amd64, wherever the check runs. Without cgo it is the same.
func load(folder string, patterns ...string) ([]*packages.Package, error) {
	loaded, err := packages.Load(&packages.Config{
		Dir:  folder,
		Mode: packages.NeedName | packages.NeedTypes,
		Env:  append(os.Environ(), "GOOS=linux", "GOARCH=amd64", "CGO_ENABLED=0"),
	}, patterns...)
	for _, p := range loaded {
		for _, problem := range p.Errors {
			err = errors.Join(err, problem)
		}
	}
	return loaded, err
}

// A checker imports the packages of an outline from its text, and others as they are.
type checker struct {
	fset    *token.FileSet
	files   map[string]*ast.File
	checked map[string]*types.Package
}

func (c *checker) Import(path string) (p *types.Package, err error) {
	if c.checked[path] == nil {
		config := types.Config{Importer: c, IgnoreFuncBodies: true}
		c.checked[path], err = config.Check(path, c.fset, []*ast.File{c.files[path]}, nil)
	}
	return c.checked[path], err
}

func typeCheck(folder string, archive *txtar.Archive) (*apidiff.Module, error) {
	c := &checker{token.NewFileSet(), map[string]*ast.File{}, map[string]*types.Package{"unsafe": types.Unsafe}}
	var imports []string
	for _, file := range archive.Files {
		parsed, err := parser.ParseFile(c.fset, file.Name, file.Data, 0)
		if err != nil {
			return nil, err
		}
		c.files[file.Name] = parsed
		for _, spec := range parsed.Imports {
			path, _ := strconv.Unquote(spec.Path.Value)
			imports = append(imports, path)
		}
	}
	if imports = slices.DeleteFunc(imports, func(path string) bool { return c.files[path] != nil }); len(imports) > 0 {
		others, err := load(folder, imports...)
		if err != nil {
			return nil, err
		}
		for _, p := range others {
			c.checked[p.PkgPath] = p.Types
		}
	}
	module := &apidiff.Module{}
	for _, file := range archive.Files {
		p, err := c.Import(file.Name)
		if err != nil {
			return nil, err
		}
		module.Packages = append(module.Packages, p)
	}
	return module, nil
}
