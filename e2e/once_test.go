package e2e

import (
	"testing"
)

const onceURL = "https://api.example.com/"

// unnamedCurl runs in the sandbox of the lab's directory.
func (l *lab) unnamedCurl() outcome {
	l.Helper()
	return l.call("run", "--", curl, "-sf", onceURL)
}

func (l *lab) writeUsersPolicy(yaml string) {
	l.Helper()
	l.with("POLICY=" + yaml).hostShell(`mkdir -p ~/.config/openshell; echo "$POLICY" > ~/.config/openshell/policy.yaml`)
}

// reachesAPI is Python that tells whether api.example.com can be connected to.
const reachesAPI = "__import__('subprocess').call(['curl', '-sfo', '/dev/null', 'https://api.example.com/']) == 0"

func TestAnApprovalEverywhereIsLiveInOtherSandboxes(t *testing.T) {
	l := newBareLab(t).up()
	running := l.probe()
	running.gets(reachesAPI, "False")
	l.call("allow", "api.example.com", "--binary", "curl", "--everywhere").succeeds()
	running.gets(reachesAPI, "True")
	l.call("run", "--name", "later", "--", curl, "-sf", onceURL).succeeds()
	l.call("run", "--name", "locked", "--locked", "--policy", l.file("none.yaml", "version: 1"), "--", curl, "-sf", onceURL).fails()
	l.call("rule", "reject", "later", "api.example.com").succeeds().prints("revoked")
	running.gets(reachesAPI, "False")
}

func TestTheUsersPolicyIsALiveLayer(t *testing.T) {
	l := newLab(t)
	l.writeUsersPolicy(policyText(allow("host: api.example.com, port: 443", curl)))
	l.curl("-f", onceURL).succeeds()
	running := l.probe()
	running.gets(reachesAPI, "True")
	l.call("policy", "check", l.name, "--binary", curl, "api.example.com:443").succeeds().prints("from the user's")
	none := l.file("none.yaml", "version: 1")
	l.run("--policy", none, "--", curl, "-sf", onceURL).succeeds()
	l.run("--locked", "--policy", none, "--", curl, "-sf", onceURL).fails()

	l.writeUsersPolicy("version: 1")
	l.call("run", "--name", l.name+"-other", "--", "true").succeeds()
	running.gets(reachesAPI, "False")
}

func TestTheUsersPolicyOpensPathsWithNoConfirmation(t *testing.T) {
	l := newLab(t)
	l.hostShell("mkdir ~/.kube; echo made-up > ~/.kube/config")
	const opening = "files: {read: [~/.kube/config]}"
	l.run("--policy", l.file("project.yaml", opening), "--", bash, "-c", "cat ~/.kube/config").omits("made-up")
	l.writeUsersPolicy(opening)
	l.shell("cat ~/.kube/config").prints("made-up")
	l.writeUsersPolicy("version: 1")
	l.shell("cat ~/.kube/config").omits("made-up")
}

func TestWorktreesShareASandboxThatAForgedOneDoesNotGet(t *testing.T) {
	l := newLab(t)
	l.hostShell(`git init -q main; cd main; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first
		git worktree add -q ../second; mkdir ../forged; cp ../second/.git ../forged`)
	l.in("main").call("allow", "api.example.com").succeeds()
	l.in("second").unnamedCurl().succeeds()
	l.in("forged").unnamedCurl().fails()
}

func TestAProjectsPolicyIsOfferedOnceForEachText(t *testing.T) {
	l := newLab(t)
	write := func(host string) { l.file("openshell.yaml", policyText(allow("host: "+host+", port: 443", curl))) }
	write("api.example.com")
	l.curl("-f", onceURL).fails().says("openshell.yaml is not in use")

	s := l.screen()
	s.enter("clear; while [ ! -e go ]; do sleep 0.05; done; openshell run -- true; echo first=$?")
	s.enter("y")
	l.file("go", "")
	s.await("api.example.com:443 for "+curl, "Use it?")
	l.curl("-f", onceURL).fails()
	s.enter("y")
	s.await("first=0")
	l.curl("-f", onceURL).succeeds()

	write("other.example.com")
	s.enter("clear; openshell run -- true; echo second=$?")
	s.await("other.example.com:443", "Use it?")
	s.enter("n")
	s.await("second=0")
	s.enter("clear; openshell run -- true; echo third=$?")
	s.await("third=0")
	l.curl("-f", onceURL).succeeds()
	l.curl("-f", "https://other.example.com/").fails()

	l.hostShell("rm openshell.yaml; mkfifo openshell.yaml")
	l.run("--", "true").succeeds().says("not a regular file")
}

func TestAnAllowedHostWithAPrivateAddressGetsAFollowUp(t *testing.T) {
	l := newLab(t)
	l.run("--", "true").succeeds()
	l.call("allow", "db.internal", "--name", l.name).succeeds().says("needs follow-up")
	l.curl("-f", "https://db.internal/").fails()
	l.call("rule", "approve", l.name, "--chunk-id", l.offers()[0].ID).succeeds()
	l.curl("-f", "https://db.internal/").succeeds()
}
