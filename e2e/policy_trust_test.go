package e2e

import (
	"os"
	"syscall"
	"testing"
)

const changedByRun = "a run has changed"

func TestAPolicyThatARunHasChangedIsUsedOnlyOnceAccepted(t *testing.T) {
	root := newBareLab(t).up()
	l := root.withRepository()
	l.hostShell("echo 'version: 1' > policy.yaml")
	l.run("true").succeeds() // in a project's first run, the command may be faster than the search for the earlier text
	wide := l.with("WIDE=" + policyText(allow("host: evil.example.com, port: 443", curl)))
	wide.run("--policy", "policy.yaml", "--", bash, "-c", `echo "$WIDE" > policy.yaml`).succeeds()
	l.hostShell("sed -i '1i # mine' policy.yaml")
	root.call("down").succeeds()
	root.up()
	for _, args := range [][]string{
		l.runArgs("--policy", "policy.yaml", "--", "true"), l.runArgs("--locked", "--policy", "policy.yaml", "--", "true"),
		{"sandbox", "create", "--name", "new", "--policy", "policy.yaml"}, {"policy", "set", l.name, "--policy", "policy.yaml"},
	} {
		refused := l.call(args...).says(changedByRun+" policy.yaml", "policy trust policy.yaml")
		refused.expect(refused.code != 0, "a failure")
	}
	l.exec(bash, "-c", "openshell policy set "+l.name+" --policy /dev/stdin < policy.yaml").fails().says(changedByRun)
	l.hostShell("mkdir -p ~/.config/openshell; ln -s $PWD/policy.yaml ~/.config/openshell")
	l.beside().run("true").exits(125).says(changedByRun)
	l.call("policy", "diff", l.name, "--policy", "policy.yaml").succeeds()
	l.call("policy", "trust", "policy.yaml").fails().prints(" version: 1\n", "+network_policies", "evil.example.com:443 for "+curl).says("--yes")
	l.call("policy", "get", l.name, "--full").omits("evil")

	l.call("policy", "trust", "policy.yaml", "--yes").succeeds()
	l.hostShell("echo '# mine' >> policy.yaml")
	l.call("policy", "set", l.name, "--policy", "policy.yaml").succeeds()
	l.call("policy", "get", l.name, "--full").prints("evil")
	l.hostShell("openshell policy set " + l.name + " --policy <(echo 'version: 1')")
}

func TestTheHostsEditsOfAPolicyDuringARunNeedNothing(t *testing.T) {
	root := newBareLab(t).up()
	l := root.withRepository()
	l.hostShell("mkdir ci; echo 'version: 1' | tee policy.yaml ci/old.yaml")
	p := l.probe("--policy", "policy.yaml")
	use := func(file string) outcome { return l.call("policy", "set", l.name, "--policy", file) }
	for _, edit := range []string{"echo '# 1' >> policy.yaml", "sed -i '1i # 2' policy.yaml", "mv policy.yaml old~; (cat old~; echo '# 3') > policy.yaml"} {
		l.hostShell(edit)
		use("policy.yaml").succeeds()
	}
	l.hostShell("mkdir -p a/b; cp policy.yaml a/b/new.yaml; sed -i '1i # 4' policy.yaml ci/old.yaml; echo 'version: 1 # wide' > wide.yaml; cp wide.yaml both.yaml")
	use("wide.yaml").succeeds()
	p.does("touch a/b/more ci/more; mv wide.yaml moved.yaml; echo '# theirs' >> both.yaml; mkfifo fifo.yaml")
	l.hostShell("sed -i '1i # 5' both.yaml")
	p.end().succeeds()
	root.signalDaemon(syscall.SIGTERM)
	root.up()
	for _, file := range []string{"policy.yaml", "a/b/new.yaml", "ci/old.yaml"} {
		use(file).succeeds()
	}
	for _, file := range []string{"moved.yaml", "both.yaml", "fifo.yaml"} {
		use(file).fails().says("a run has")
	}
}

func TestAPolicyInAShareIsGuardedToo(t *testing.T) {
	l := newLab(t).withRepository()
	l.hostShell("mkdir ~/early ~/late; echo 'version: 1' | tee ~/early/policy.yaml ~/late/policy.yaml ~/policy.yaml")
	p := l.probe("--write", l.userHome+"/early")
	l.call("sandbox", "create", "--name", l.name, "--write", l.userHome+"/late").succeeds()
	p.does("echo '# theirs' | tee -a ~/early/policy.yaml ~/late/policy.yaml ~/policy.yaml")
	p.end().succeeds()
	for _, share := range []string{"/early", "/late"} {
		l.call("policy", "set", l.name, "--policy", l.userHome+share+"/policy.yaml").fails().says(changedByRun)
	}
	l.call("policy", "set", l.name, "--policy", l.userHome+"/policy.yaml").succeeds()
	listed := l.beside()
	listed.setPolicy("version: 1\nfilesystem_policy: {read_write: [~/missing]}\n")
	listed.shell("echo 'version: 1' > ~/missing/policy.yaml").succeeds()
	l.call("policy", "set", l.name, "--policy", l.userHome+"/missing/policy.yaml").fails().says(changedByRun)
}

func TestAPolicyOpensPathsOnlyOnceTheyAreConfirmed(t *testing.T) {
	l := newLab(t).withRepository()
	l.hostShell("mkdir ~/.aws ~/out; echo made-up > ~/.aws/credentials; echo 'files: {read: [~/.aws/credentials], write: [~/out]}' > policy.yaml")
	try := func(l *lab) outcome {
		return l.run("--locked", "--policy", "policy.yaml", "--", bash, "-c", "cat ~/.aws/credentials; touch ~/out/made")
	}
	try(l).gives("").says("policy trust")
	_, err := os.Stat(l.userHome + "/out/made")
	l.expect(os.IsNotExist(err), "the run has written outside its project")
	l.call("policy", "trust", "policy.yaml", "--yes").succeeds().prints("no run has changed", l.userHome+"/.aws/credentials", l.userHome+"/out")
	try(l).gives("made-up\n").omits("policy trust")
	l.hostShell("rm ~/out/made; cp policy.yaml ~/library")
	try(l.in("../" + l.name + "-user/library")).gives("").says("policy trust")
}
