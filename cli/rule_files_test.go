package cli

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/policy"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

func (p *gatewayShell) denyFile(kind, access, path string) (id string) {
	p.Helper()
	return p.submit(&openshellv1.PolicyChunk{Kind: kind, Access: access, Path: path, Binary: curlPath, DenialStage: "file"})
}

// newHome gives the caller a home folder, apart from the project.
func (s *shell) newHome() string {
	home := realPath(s.TempDir())
	s.Setenv("HOME", home)
	return home
}

func TestAFileProposalIsShownAndDecidedByItsID(t *testing.T) {
	p := newProject(t)
	long := "/srv/" + strings.Repeat("long/", 30) + "out"
	key, socket, host := p.denyFile("file", "read", "/srv/key: #1"), p.denyFile("socket", "write", "/run/a.sock"), p.deny("example.com")
	p.denyFile("file", "write", long)
	p.run("rule get").exits(0).prints("/srv/key: #1 (read)", "/run/a.sock (socket)", "pending  ...", "writing "+long+"\n").omits(":0")
	got := p.proposals()
	if file := got[3]; fmt.Sprint(got[1].Kind, "|", file.Kind, "|", file.Access, "|", file.Path, "|", file.Binary, "|", file.Host, "|", file.Port) !=
		"network|file|read|/srv/key: #1|"+curlPath+"||0" {
		t.Errorf("got %+v", got)
	}
	p.run("rule show --chunk-id", key).exits(0).prints("Path:", curlPath, "would make", "+files:\n+  read:\n+    - '/srv/key: #1'\n")
	p.run("__complete rule approve --chunk-id", "").prints("pending the socket /run/a.sock")
	p.run("rule edit --rule - --chunk-id", key).fails(1, "no rule to edit", "--read")
	p.run("rule inspect --chunk-id", key).fails(1, "no requests to inspect")
	p.run("rule prompt").exits(0).prints("example.com").omits("/srv").omits(key)
	p.run("policy export --include-pending").exits(0).says("left out").prints("example.com").omits("files:")

	for _, flag := range []string{"", "--include-security-flagged", "--skip-security-flagged"} {
		p.run("rule approve-all " + flag).exits(0).says("left 3 proposals for files or sockets pending")
	}
	p.expectStatus("pending", key, socket)
	p.expectStatus("approved", host)

	p.run("rule approve --for 1h --chunk-id", socket).exits(0).prints("approved the socket /run/a.sock, until")
	p.run("rule approve --chunk-id", key).exits(0).prints("approved reading /srv/key: #1;")
	p.run("policy diff").exits(0).prints("+  read:\n")
	p.run("policy get --full").exits(0).prints("Files:", "/run/a.sock")
	p.run("policy export").exits(0).prints("/srv/key").omits("a.sock")
	p.run("rule reject --chunk-id", key).exits(0).prints("revoked reading /srv/key: #1;").omits("base policy")
	p.run("rule history").prints("revoked", "reading /srv/key: #1")
}

func TestARevokeSaysWhatStillAllowsAFile(t *testing.T) {
	p := newProject(t)
	home := p.newHome()
	p.run("policy set --policy", p.file("base.yaml", "files: {read: [~/key]}")).exits(0)
	key, inner, outer := p.denyFile("file", "read", home+"/key"), p.denyFile("file", "write", "/srv/a/b"), p.denyFile("file", "write", "/srv/a")
	p.run("rule approve --chunk-id", key, "--chunk-id", inner, "--chunk-id", outer).exits(0)
	p.run("rule reject --chunk-id", key).exits(0).says(`also in the base policy, as "~/key"`)
	p.run("rule reject --chunk-id", inner).exits(0).says("still allowed by the grant for writing /srv/a, from an approval in this sandbox;")
}

func TestAnExportsFilesFitAnotherMachine(t *testing.T) {
	p := newProject(t)
	home := p.newHome()
	base := fmt.Sprintf("files: {write: [%s/written, ~/both], hide: [.env, .other]}", home)
	p.run("policy set --policy", p.file("base.yaml", base)).exits(0)
	for _, id := range []string{
		p.denyFile("file", "read", home+"/.kube/config"), p.denyFile("file", "read", p.directory+"/.env"),
		p.denyFile("file", "write", home+"/both"), p.denyFile("file", "write", "/srv/out"), p.denyFile("socket", "write", home+"/a.sock"),
	} {
		p.run("rule approve --chunk-id", id).exits(0)
	}
	exported := p.run("policy export").exits(0).printsExactly(`version: 1
network_policies: {}
files:
  write:
    - ` + home + `/written
    - ~/both
    - /srv/out
  read:
    - .env
    - ~/.kube/config
  hide:
    - .other
  sockets:
    - ~/a.sock
`).stdout
	p.run("policy diff --exit-code --policy", p.file("same.yaml", exported)).exits(0)
	p.run("policy diff --exit-code --policy", p.file("full.yaml", strings.Replace(exported, "~/.kube", home+"/.kube", 1))).exits(0)
	p.run("policy diff --exit-code --policy", p.file("less.yaml", strings.Replace(exported, "    - /srv/out\n", "", 1))).exits(1).prints("-    - /srv/out")
	p.run("policy update --add-endpoint a.test:443 --binary ./bin//tool").exits(0)
	p.run("policy get --base").prints("~/both", "path: ./bin/tool\n")
}

func TestCheckResolvesBinariesFromHomeAndProject(t *testing.T) {
	s := newShell(t)
	home := s.newHome()
	s.ok(os.Symlink(s.file(home+"/real/tool", ""), "link"))
	for binary, code := range map[string]int{"~/real/tool": 0, "~/*/tool": 0, "./link": 0, "./real/tool": exitDenied, "link": exitDenied} {
		s.run("policy check a.test:443 --binary", home+"/real/tool", "--policy", s.file("p.yaml", allowing("a.test", binary))).exits(code)
	}
}

func TestALockedReportSaysWhichFilesToAdd(t *testing.T) {
	attempt := func(kind, use, path string, outcome access.Outcome) *agentv1.Denial {
		return &agentv1.Denial{Kind: kind, Access: use, Path: path, Outcome: outcome, Binary: curlPath, Stage: "file", Count: 1, Proposed: true}
	}
	summary := &agentv1.RunSummary{Denials: 4, Unexpected: 3, Attempts: []*agentv1.Denial{
		attempt("file", "write", "/srv/```|<b>", access.Denied), attempt("socket", "write", "/src/a.sock", access.Denied),
		attempt("file", "read", "/home/u/key", access.Hidden), attempt("file", "write", `/escaped\n`, access.Denied),
	}}
	summary.Attempts[3].Proposed = false
	from := anchors{home: "/home/u", project: "/src"}
	r := newReport("app", "make", &agentv1.RunMode{LockedPolicy: &sandboxv1.SandboxPolicy{}}, summary)
	if got := string(policy.EncodeJSON(r.filesToAdd(from))); strings.Contains(got, "key") || strings.Contains(got, "escaped") || !strings.Contains(got, `["a.sock"]`) {
		t.Errorf("after a success, got %s", got)
	}
	r.ExitCode = 1
	r.FilesToAdd = r.filesToAdd(from)
	want := []string{
		"| `writing /srv/\\x60\\x60\\x60\\x7c\\x3cb\\x3e` |", "| `the socket /src/a.sock` |", "#### Hidden files that were opened",
		"```yaml\nfiles:\n  write:\n    - /srv/```|<b>\n  read:\n    - ~/key\n  sockets:\n    - a.sock\n```\n",
	}
	if !containsAll(r.markdown(), want) {
		t.Errorf("got:\n%s", r.markdown())
	}
	encoded, err := encodeJSON(r, "")
	if err != nil || !containsAll(encoded, []string{`"kind":"socket"`, `"protocol":"unix"`, `"access":"read"`, `"outcome":"hidden"`, `"read":["~/key"]`}) {
		t.Errorf("got %s (%v)", encoded, err)
	}
	if r.Mode = "enforce"; r.filesToAdd(from) != nil {
		t.Error("a run that is not locked has lines to add")
	}
}

func TestAChangeOfFilesIsAChangeOfAccess(t *testing.T) {
	before := &sandboxv1.SandboxPolicy{Files: &sandboxv1.FileRules{Write: []string{"/a", "/b"}, Hide: []string{".env"}}}
	after := &sandboxv1.SandboxPolicy{Files: &sandboxv1.FileRules{Write: []string{"/b"}, Sockets: []string{"/s"}}}
	if got := describeAccessChange(before, after); !slices.Equal(got, []string{"lost: writing /a", "gained: reading .env, the socket /s"}) {
		t.Errorf("got %q", got)
	}
}
