// Package login keeps a coding agent's login file the same on the host and in a private copy.
//
// A mount could not do this: a file that is mounted must exist, and can be neither renamed over nor removed.
package login

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
)

// A Pair is what is known of the two files of one login. Its zero value knows nothing, so the newer file wins.
// It is not safe for concurrent use.
type Pair struct {
	// Keys are patterns for the keys of the JSON object whose values may reach the host.
	// Some coding agents keep settings in the same file, which could make the host start a program.
	Keys []string
	// Tokens are the paths in the object, with dots between their keys, at which the file inside has placeholders.
	Tokens []string

	// issued has the tokens that a server has given the run, and that the host's file lacks so far.
	issued map[string]string
	// onHost and inside are the contents after the last Sync, and nil for a missing file.
	onHost, inside []byte
}

var (
	// ErrNotSaved means that the host lacks a new login, which only the file inside has.
	ErrNotSaved = errors.New("write it on the host")
	// errNotJSON means that the file inside is no login, or is being written.
	errNotJSON = errors.New("it is not a JSON object")
)

// Sync copies whichever file has changed, or the newer one if both have.
// A logout on the host removes the file inside, but one inside leaves the host's.
func (p *Pair) Sync(host, inside File) error {
	onHost, err := host.read()
	if err != nil {
		return fmt.Errorf("read it on the host: %w", err)
	}
	inRun, insideErr := inside.read()
	hostChanged := !bytes.Equal(onHost.content, p.onHost)
	runChanged := inRun.content != nil && !bytes.Equal(inRun.content, p.inside)
	if runChanged && (!hostChanged || inRun.modified.After(onHost.modified)) {
		insideErr = p.copyOut(host, inside, onHost, inRun)
		if !errors.Is(insideErr, errNotJSON) && !errors.Is(insideErr, errLoggedOut) {
			return insideErr
		}
	}
	if !hostChanged {
		return insideErr
	}
	if p.onHost != nil { // the host has a later login than any that was issued here
		p.issued = nil
	}
	if err := p.copyIn(inside, onHost); err != nil {
		return err
	}
	p.onHost = onHost.content
	return nil
}

// copyIn writes a version inside, with placeholders for its tokens.
func (p *Pair) copyIn(inside File, next version) error {
	next.content = p.mask(next.content)
	if err := inside.replace(next); err != nil {
		return fmt.Errorf("write it in the private copy: %w", err)
	}
	p.inside = next.content
	return nil
}

// Forget has the next Sync copy the host's file in again, unless the one inside is newer.
func (p *Pair) Forget() { p.onHost, p.inside, p.issued = nil, nil, nil }

func (p *Pair) copyOut(host, inside File, onHost, inRun version) error {
	unmasked, err := p.unmask(inRun.content, onHost.content)
	if err != nil {
		return err
	}
	merged, err := p.merge(onHost.content, unmasked)
	if err != nil {
		return err
	}
	if !bytes.Equal(merged, onHost.content) {
		if err := host.replaceIfStill(onHost, version{merged, inRun.modified}); err != nil {
			return fmt.Errorf("%w: %w", ErrNotSaved, err)
		}
	}
	p.onHost, p.inside, p.issued = merged, inRun.content, nil
	if !bytes.Equal(p.mask(inRun.content), inRun.content) { // a key was typed inside
		return p.copyIn(inside, inRun)
	}
	return nil
}

type object map[string]json.RawMessage

// parse passes over the lines of comment that Copilot puts first.
func parse(content []byte) (parsed object, _ error) {
	for bytes.HasPrefix(content, []byte("//")) {
		_, content, _ = bytes.Cut(content, []byte("\n"))
	}
	if json.Unmarshal(content, &parsed) != nil || parsed == nil {
		return nil, errNotJSON
	}
	return parsed, nil
}

// merge returns the host's file with the run's values for the Keys.
// It returns the host's as it is if those are the same, or if the run has none.
func (p *Pair) merge(onHost, inRun []byte) ([]byte, error) {
	isLogin := func(key string, _ json.RawMessage) bool {
		return slices.ContainsFunc(p.Keys, func(pattern string) bool {
			matches, _ := path.Match(pattern, key)
			return matches
		})
	}
	merged, err := parse(inRun)
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(merged, func(key string, value json.RawMessage) bool { return !isLogin(key, value) })
	if len(merged) == 0 {
		return onHost, nil
	}
	before, _ := parse(onHost) // a missing or broken one has nothing to keep
	others := maps.Clone(before)
	maps.DeleteFunc(others, isLogin)
	maps.Copy(merged, others)
	encoded, err := json.Marshal(merged)
	if same, _ := json.Marshal(before); bytes.Equal(same, encoded) {
		return onHost, nil
	}
	return encoded, err
}
