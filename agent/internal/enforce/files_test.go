package enforce_test

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/enforce"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/runmode"
	"github.com/openshell/openshell/policy"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

type fileRules = sandboxv1.FileRules

// fileGrant takes zero for a grant that lasts.
func fileGrant(access, path string, length time.Duration) *sandboxv1.FileGrant {
	grant := &sandboxv1.FileGrant{Kind: "file", Access: access, Path: path}
	if length != 0 {
		grant.ExpiresAtMs = time.Now().Add(length).UnixMilli()
	}
	return grant
}

func (f *fixture) loadFiles(base *fileRules, grants ...*sandboxv1.FileGrant) error {
	merged := &sandboxv1.SandboxPolicy{Files: policy.MergeFiles(base, grants)}
	return f.Load(&sandboxv1.GetSandboxConfigResponse{Version: 1, Policy: merged, BaseFiles: base, FileGrants: grants})
}

// wantFiles checks a snapshot, and the one that the next agent makes from its config.
func wantFiles(t *testing.T, snapshot *enforce.Snapshot, base *fileRules, grants string) {
	t.Helper()
	next := newFixture(runmode.Mode{}, nil)
	defer next.Close()
	if err := next.Load(snapshot.Config()); err != nil {
		t.Fatal(err)
	}
	for _, s := range []*enforce.Snapshot{snapshot, next.Current()} {
		var got []string
		for _, grant := range s.FileGrants {
			got = append(got, grant.GetAccess()+" "+grant.GetPath())
		}
		if strings.Join(got, ", ") != grants || !proto.Equal(s.BaseFiles, base) {
			t.Errorf("got %q on the base %v; want %q on %v", got, s.BaseFiles, grants, base)
		}
	}
}

func TestATimedFileGrantEndsWithNoGateway(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		err := f.loadFiles(nil, fileGrant("hide", "/a", 0), fileGrant("read", "/a", time.Hour), fileGrant("write", "/over", -time.Second))
		if err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Hour - time.Millisecond)
		wantFiles(t, f.Current(), nil, "read /a")
		time.Sleep(time.Millisecond)
		synctest.Wait()
		wantFiles(t, f.Current(), nil, "hide /a")
	})
}

func TestALockedPolicysFilesAreItsBaseAndAreNotServed(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		files := &fileRules{Hide: []string{"~/secret"}}
		if err := f.Load(&sandboxv1.GetSandboxConfigResponse{Policy: &sandboxv1.SandboxPolicy{Files: files}}); err != nil {
			t.Fatal(err)
		}
		wantFiles(t, f.Current(), files, "")
		if served, err := f.Current().YAML(); err != nil || strings.Contains(string(served), "secret") {
			t.Errorf("the sandbox would be served %s (%v)", served, err)
		}
	})
}

func TestARevisionThatCannotLoadStillNarrowsFiles(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		err := f.loadFiles(&fileRules{Write: []string{"kept", "lost"}, Hide: []string{"old"}},
			fileGrant("read", "/revoked", 0), fileGrant("write", "/timed", 0), fileGrant("hide", "/old", 0))
		if err != nil {
			t.Fatal(err)
		}
		err = f.loadFiles(&fileRules{Write: []string{"kept", "new"}, Hide: []string{"new", "~bad"}},
			fileGrant("write", "/timed", time.Hour), fileGrant("read", "/new", 0), fileGrant("hide", "/hidden", 0), fileGrant("execute", "/x", 0))
		if err == nil {
			t.Fatal("it has loaded")
		}
		narrowed := &fileRules{Write: []string{"kept"}, Hide: []string{"old", "new"}}
		wantFiles(t, f.Current(), narrowed, "write /timed, hide /old, hide /hidden")
		time.Sleep(time.Hour)
		synctest.Wait()
		wantFiles(t, f.Current(), narrowed, "hide /old, hide /hidden")
		if f.loadFiles(nil, fileGrant("execute", "/x", 0)) == nil || f.loadFiles(nil, fileGrant("read", "x", 0)) == nil {
			t.Error("a grant that is not understood has loaded")
		}
	})
}

func TestARejectionIsOfOneUseOfOnePath(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		f.LoadRejections(&sandboxv1.GetSandboxConfigResponse{RefusalsVersion: 1, Refusals: []*sandboxv1.Refusal{
			{Kind: "file", Access: "read", Path: "/a"}, {Kind: "socket", Access: "write", Path: "/s"},
		}})
		f.LoadRejections(f.Current().Config())
		for file, want := range map[access.File]bool{
			{Path: "/a", Use: access.Read}: true, {Path: "/s", Use: access.Reach}: true,
			{Path: "/a", Use: access.Write}: false, {Path: "/s", Use: access.Write}: false, {Path: "/a/b", Use: access.Read}: false,
		} {
			if got := f.Current().RejectsFile(file); got != want {
				t.Errorf("%v: got %t", file, got)
			}
		}
	})
}

type inHome struct{ noLinks }

func (inHome) Aliases(programs []string) []string { return policy.Aliases(programs, "/home/u", "") }

func TestARuleFromHomeIsForEachRunsOwn(t *testing.T) {
	withFixture(t, runmode.Mode{}, func(t *testing.T, f *fixture) {
		f.setRules(allow(plainA, "~/bin/*"))
		if _, err := f.connect("/home/u/bin/tool", "a.example.com", 443); err == nil {
			t.Error("it is allowed in a run without a home")
		}
		f.run.Links = inHome{}
		if _, err := f.connect("/home/u/bin/tool", "a.example.com", 443); err != nil {
			t.Error(err)
		}
	})
}
