package cli

import (
	"os"
	"testing"

	"github.com/openshell/openshell/internal/apiconst"
)

func TestSandboxListGetDelete(t *testing.T) {
	p := newGateway(t)
	p.run("sandbox list").exits(0).printsExactly("").says("no sandbox yet")
	p.run("sandbox list -o json").exits(0).prints(`"sandboxes": []`)
	p.run("rule get").fails(exitFailure, "no sandbox yet")

	p.open("app", p.directory)
	p.open("web", "/srv/web")
	p.deny("a.test")
	p.run("sandbox list").exits(0).prints("NAME", "\napp ", "/srv/web\n")
	p.run("sandbox get").exits(0).prints("app\n", p.directory, "Pending proposals:   1\n")
	got := decoded[sandboxJSON](p.run("sandbox get web -o json"))
	if got.Name != "web" || got.PolicyVersion != 1 || int(got.OwnerUID) != os.Getuid() {
		t.Errorf("got %+v", got)
	}

	p.run("sandbox delete app wbe").fails(exitFailure, "wbe", "sandbox list")
	p.run("sandbox delete app app").exits(0).printsExactly("deleted sandbox \"app\"\n")
	p.run("sandbox delete web -o json").exits(0).prints(`"deleted": [`, `"web"`)
	p.run("sandbox get web").fails(exitFailure, "web", "sandbox list")
	p.run("policy check web --binary /x a.test:1").fails(exitCheckError, "web", "sandbox list")
}

func TestTheDefaultSandbox(t *testing.T) {
	p := newProject(t)
	id := p.deny("a.test")
	p.ok(os.Mkdir(".git", 0o755))
	p.ok(os.Mkdir("src", 0o755))
	t.Chdir("src")
	p.run("rule get").prints("a.test").omits("used last")

	t.Chdir(t.TempDir())
	p.run("rule get").exits(0).prints("a.test").says(`"app", which was used last`)
	p.file("p.yaml", "version: 1")
	for _, line := range []string{"rule approve-all", "rule clear", "rule approve --chunk-id " + id, "rule reject --chunk-id " + id, "policy set --policy p.yaml"} {
		p.run(line).fails(exitFailure, "has no sandbox", "sandbox list")
	}
	p.run("rule approve-all", "").fails(exitFailure, "name is empty")
	p.expectStatus(apiconst.Pending, id)
}

func TestANameWinsOverThePolicyVariable(t *testing.T) {
	p := newProject(t)
	t.Setenv("OPENSHELL_SANDBOX_POLICY", p.file("p.yaml", allowing("a.test", "/x")))
	p.run("policy check --binary /x a.test:443").exits(0)
	p.run("policy check app --binary /x a.test:443").exits(1)
}
