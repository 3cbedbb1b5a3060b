package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func (l *lab) pinFolders() []string { return must(filepath.Glob(l.home + "/run/bpf/????????????????")) }

// agePins makes the hooks that are in force look like those of another build.
func (l *lab) agePins() {
	l.Helper()
	folders := l.pinFolders()
	l.expect(len(folders) == 1, "the pins are in %q", folders)
	check(os.Rename(folders[0], filepath.Join(filepath.Dir(folders[0]), "0000000000000000")))
}

// keepTrying has a probe try a denied address without pause, until it is asked for outcomes().
func (p *probe) keepTrying() {
	p.Helper()
	p.gets("import threading; seen, stop = set(), threading.Event()", "ok")
	p.gets("def attempt(_): return seen.add(outcome(tcp, '"+publicIP+"')) or stop.wait(0.001)", "ok")
	p.gets("trying = threading.Thread(target=any, args=[map(attempt, range(10**6))]); trying.start()", "ok")
	p.gets("def outcomes(): stop.set(); trying.join(); return seen", "ok")
}

func TestALaterBuildTakesOverWithNoOpenMoment(t *testing.T) {
	l := newBareLab(t).up()
	run := l.directProbe()
	group := l.newCgroup()
	attached := l.workload(group)
	l.attach("--cgroup", string(group)).succeeds()
	for _, p := range []*probe{run, attached} {
		p.prime(echoOnce)
		p.gets("live = tcp('a.example.com'); assert is_direct(live); live.send(b'\\xff'); live.recv(1)", "ok")
		p.keepTrying()
	}

	l.signalDaemon(syscall.SIGTERM)
	l.agePins()
	l.up().call("status").succeeds().omits("no network")
	folders := l.pinFolders()
	l.expect(len(folders) == 1 && !strings.HasSuffix(folders[0], "0000000000000000"), "the pins are in %q", folders)
	for _, p := range []*probe{run, attached} {
		p.gets("outcomes()", "{'EPERM'}")
		p.gets("ping(live) + ping(tcp('a.example.com'))", "xx")
	}

	l.replaceRules(allow("host: b.example.com, port: 7777", python)).succeeds()
	for _, p := range []*probe{run, attached} {
		p.gets("live.recv(1)", cut)
		p.gets("ping(tcp('b.example.com'))", "x")
	}
	l.call("sandbox", "detach", l.name).succeeds()
	attached.gets("ping(tcp('"+publicIP+"'))", "x")
}

func TestWhatCannotBeReadStaysClosedAndSaysWhatToDo(t *testing.T) {
	for name, records := range map[string][]string{"of workloads": {"run/runs/*/record", "data/attachments/[0-9]*"}, "of their sandbox": {"run/policies/*"}} {
		t.Run(name, func(t *testing.T) {
			l := newBareLab(t).up()
			l.setRules(allow("host: "+secondIP+", port: 7777", python))
			group := l.newCgroup()
			run, attached := l.probe(), l.workload(group)
			l.attach("--cgroup", string(group)).succeeds()
			run.keepTrying()
			attached.keepTrying()

			l.signalDaemon(syscall.SIGKILL)
			l.agePins()
			for _, pattern := range records {
				for _, path := range must(filepath.Glob(l.home + "/" + pattern)) {
					check(os.Truncate(path, must(os.Stat(path)).Size()-1))
				}
			}
			status := l.up().call("status").prints("end it, and start it again")
			run.awaitNotice("has no network", "start it again")
			for _, p := range []*probe{run, attached} {
				p.gets("outcomes()", "{'EPERM'}")
			}
			run.gets("tcp('"+secondIP+"')", "EPERM", "ECONNREFUSED")
			if name == "of workloads" {
				status.prints("openshell sandbox attach", string(group))
				attached.gets("tcp('"+secondIP+"')", "EPERM")
			}
			l.unreached("")

			run.end().succeeds()
			if name == "of workloads" { // otherwise the declaration is whole, and the gateway has the policy
				l.attach("--cgroup", string(group)).succeeds()
			}
			l.eventually("the policy", func() bool { return attached.try("tcp('%s')", secondIP) == "ok" })
			attached.gets("ping(tcp('"+secondIP+"')) + outcome(tcp, '"+publicIP+"')", "xEPERM")
			l.eventually("the warnings to go", func() bool { return !strings.Contains(l.call("status").stdout, "no network") })
			l.call("down", "--detach").succeeds()
			l.leavesNothing()
		})
	}
}

func TestARunThatWasNotTakenOverKeepsItsPrivateCopy(t *testing.T) {
	root := newBareLab(t).up()
	l := root.bobAtHome("echo host > notes")
	old := l.probe()
	old.does("echo first > ~/first")
	root.signalDaemon(syscall.SIGKILL)
	check(os.Truncate(l.home+"/run/runs/"+l.runIDs()[0]+"/record", 1))
	root.up()
	old.awaitNotice("has no network")

	l.files("drop", "--yes").fails().says("running")
	old.does("test ! -e ~/second")
	l.inCopy("cat first; echo second > second").gives("first\n")
	old.does("cat ~/second >> ~/notes") // in an overlay of its own it would not see that file, and could not copy this one up
	l.inCopy("cat notes").gives("host\nsecond\n")

	old.end()
	l.eventually("the copy to be free", func() bool { return l.files("drop", "--yes").code == 0 })
}
