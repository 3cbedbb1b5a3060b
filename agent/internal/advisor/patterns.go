package advisor

import (
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"net"
	"path"
	"slices"
	"strings"

	"github.com/gobwas/glob"
	"go.yaml.in/yaml/v3"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
)

//go:embed patterns.yaml
var builtInPatterns []byte

// Patterns recognise jobs. The zero value recognises none.
type Patterns []*pattern

type pattern struct {
	job          string
	names, paths []*glob.Pattern
	hosts, next  []destination
}

type destination struct {
	host string
	port uint16
}

// LoadPatterns returns those of a user's file, which may be empty, and then the built-in ones.
func LoadPatterns(own []byte) (Patterns, error) {
	first, err := parsePatterns(own)
	if err != nil {
		return nil, err
	}
	rest, err := parsePatterns(builtInPatterns)
	return append(first, rest...), err
}

type writtenPattern struct {
	Job                   string
	Programs, Hosts, Next []string
}

func parsePatterns(data []byte) (patterns Patterns, err error) {
	var written []writtenPattern
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	decoder.KnownFields(true)
	if err := decoder.Decode(&written); err != nil && !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("want a list whose entries have job, programs, hosts and next: %w", err)
	}
	for i, w := range written {
		p, err := w.compile()
		if err != nil {
			return nil, fmt.Errorf("pattern %d: %w", i+1, err)
		}
		patterns = append(patterns, p)
	}
	return patterns, nil
}

func (w writtenPattern) compile() (p *pattern, err error) {
	const maxJobBytes, maxNext = 100, 20
	switch p = (&pattern{job: text.Printable(strings.TrimSpace(w.Job))}); {
	case p.job == "" || len(p.job) > maxJobBytes || len(w.Programs) == 0:
		return nil, fmt.Errorf("it needs programs, and a job of up to %d bytes", maxJobBytes)
	case len(w.Next) > maxNext || (len(w.Next) > 0 && len(w.Hosts) == 0):
		return nil, fmt.Errorf("next takes up to %d hosts, and needs hosts to come after", maxNext)
	}
	for _, program := range w.Programs {
		compiled, err := glob.Compile(program, '/')
		if err != nil {
			return nil, fmt.Errorf("the program %q: %w", program, err)
		}
		if strings.Contains(program, "/") {
			p.paths = append(p.paths, compiled)
		} else {
			p.names = append(p.names, compiled)
		}
	}
	if p.hosts, err = parseDestinations(w.Hosts); err == nil {
		p.next, err = parseDestinations(w.Next)
	}
	return p, err
}

func parseDestinations(written []string) (list []destination, err error) {
	for _, entry := range written {
		withPort := strings.TrimSpace(entry)
		if _, _, err := net.SplitHostPort(withPort); err != nil {
			withPort += ":443"
		}
		host, port, err := policy.SplitHostPort(withPort)
		if err != nil {
			return nil, fmt.Errorf("the host %q: want HOST or HOST:PORT: %w", entry, err)
		}
		list = append(list, destination{host, port})
	}
	return list, nil
}

func (p *pattern) covers(program string) bool {
	return slices.ContainsFunc(p.names, func(g *glob.Pattern) bool { return g.Match(path.Base(program)) }) ||
		slices.ContainsFunc(p.paths, func(g *glob.Pattern) bool { return g.Match(program) })
}

// match goes by ancestors only at a pattern's own hosts: what an install script calls is not the install.
func (ps Patterns) match(d access.Denial) *pattern {
	to, itself := destination{d.Host, d.Port}, []string{d.Program, d.Script}
	for _, p := range ps {
		programs := itself
		if len(p.hosts) > 0 {
			programs = slices.Concat(itself, d.Ancestors, d.Scripts)
			if !slices.Contains(p.hosts, to) && !slices.Contains(p.next, to) {
				continue
			}
		}
		if slices.ContainsFunc(programs, func(program string) bool { return program != "" && p.covers(program) }) {
			return p
		}
	}
	return nil
}

// after returns the hosts that a job needs once it has reached one.
func (p *pattern) after(to destination) []destination {
	if !slices.Contains(p.hosts, to) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(p.next), func(next destination) bool { return next == to })
}
