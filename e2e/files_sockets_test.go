package e2e

import (
	"fmt"
	"os"
	"testing"
)

// outOfReach are the errors of a connection to one of the host's sockets. Which one it is depends on the kernel and the folder.
var outOfReach = []string{"EACCES", "EPERM", "ECONNREFUSED", "ENOENT", "ENOTSOCK"}

func TestSocketsInTheCopyAndInRunAreOutOfReachOnEveryKernel(t *testing.T) {
	l := newLab(t)
	p, host := l.probe(), l.hostProbe()
	host.gets("servers = []", "ok")
	for _, folder := range []string{l.userHome, scratch, "/run", "/dev/shm"} {
		path := folder + "/" + l.name + ".sock"
		l.Cleanup(func() { os.Remove(path) })
		host.gets(fmt.Sprintf("servers.append(create_server(%q, family=AF_UNIX)); unix(%[1]q)", path), "ok")
		p.gets(fmt.Sprintf("unix(%q)", path), outOfReach...)
		p.gets(fmt.Sprintf("own = create_server(%q, family=AF_UNIX); unix(%[1]q)", path+"-own"), "ok")
	}
}

func TestSocketsThatExistAtTheStartAreOutOfReachWhateverTheirNames(t *testing.T) {
	l := newLab(t)
	host := l.hostProbe()
	host.gets("def serve(path): return create_server(path, family=AF_UNIX)", "ok")
	host.gets("os.mkdir('sub'); kept = [serve('relative'), serve(os.path.abspath('with space')), serve(os.path.abspath('sub/first'))]", "ok")
	host.gets("os.link('sub/first', 'sub/linked'); os.remove('sub/first')", "ok")
	other := l.startProbe(l.command(l.Context(), "/usr/bin/unshare", "--net", "--mount", python, "-c", probeSource))
	other.gets("kept = create_server(os.path.abspath('other'), family=AF_UNIX)", "ok")
	p := l.probe()
	for _, name := range []string{"relative", "with space", "sub/linked", "other"} {
		host.gets(fmt.Sprintf("unix(%q)", name), "ok")
		p.gets(fmt.Sprintf("unix(%q)", name), outOfReach...)
	}
}

func TestAGrantForASocketIsLiveAndSoIsItsRevoke(t *testing.T) {
	l := newLab(t)
	host := l.hostProbe()
	paths := []string{l.userHome + "/agent", "/run/" + l.name + ".sock", l.directory + "/service"}
	host.gets("servers = {}", "ok")
	for _, path := range paths {
		host.gets(fmt.Sprintf("servers[%q] = create_server(%[1]q, family=AF_UNIX)", path), "ok")
	}
	p := l.probe()
	for _, path := range paths {
		connect := fmt.Sprintf("unix(%q)", path)
		p.gets(connect, outOfReach...)
		asked := l.proposal("socket write " + path + " " + python)
		l.approve(asked)
		p.gets(connect, "ok")
		l.probe().gets(connect, "ok")
		host.gets(fmt.Sprintf("os.remove(%q); servers[%[1]q] = create_server(%[1]q, family=AF_UNIX)", path), "ok")
		l.eventually("the restarted server", func() bool { return p.try("%s", connect) == "ok" })
		l.reject(asked)
		if path != l.directory+"/service" || !l.coversSocketsByMounts() {
			p.gets(connect, outOfReach...)
		}
	}
}

// coversSocketsByMounts reports whether this kernel leaves a socket open that the host makes in a project during a run.
func (l *lab) coversSocketsByMounts() bool {
	for _, missing := range l.missingProtections() {
		if missing.Name == "Unix sockets with a path" {
			return true
		}
	}
	return false
}
