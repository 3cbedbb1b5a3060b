package e2e

import (
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// script runs bash outside the sandbox. In it, $RUN starts a run.
func (l *lab) script(text string) outcome {
	l.Helper()
	return l.with("RUN=openshell run --quiet --name "+l.name+" --").exec(bash, "-c", text)
}

func TestAChildMayFinishAfterTheCommand(t *testing.T) {
	l := newLab(t)
	l.script(`$RUN bash -c 'exec > >(cat >/dev/null; sleep .2; echo whole >log); echo done'; cat log`).isSilent().gives("whole\n")
}

func TestWhatACommandLeavesIsTerminatedAndThenKilled(t *testing.T) {
	l := newLab(t)
	hostile := l.copyOf("/usr/bin/sleep", "a) Z\n\x1b[2J")
	const leave = `
		mkfifo ready
		bash -c 'trap "echo tidied; exit" TERM; echo >ready; read -t 1000 <> <(:)' & read <ready
		(trap '' TERM; "$0" 1000) &
		exit 7`
	l.run("--quiet", "--", bash, "-c", leave, hostile).exits(7).gives("tidied\n").
		says(`sent SIGTERM to 2 processes ("bash", "a) Z\n\x1b[2J")`, `killed 1 process ("a) Z\n\x1b[2J")`).omits("\x1b")
}

func TestRunDiesOfItsCommandsSignal(t *testing.T) {
	l := newLab(t)
	for _, signal := range []syscall.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGKILL, unix.SIGSEGV, unix.SIGPIPE, unix.SIGQUIT, 40} {
		cmd := l.command(l.Context(), program, l.runArgs("-q", "--report", "report.json", "--",
			"env", "--default-signal", bash, "-c", fmt.Sprintf("ulimit -c 0; exec kill -%d $$", signal))...)
		done := l.finish(cmd)
		status := cmd.ProcessState.Sys().(syscall.WaitStatus)
		done.expect(status.Signal() == signal && !status.CoreDump() && done.stderr == "", fmt.Sprint("a silent death of ", signal))
		l.exec("/usr/bin/cat", "report.json").prints(fmt.Sprintf(`"exit_code": %d`, 128+signal))
	}
}

func TestIgnoredAndBlockedSignalsPassOn(t *testing.T) {
	l := newLab(t)
	const with = "env --default-signal --ignore-signal=HUP,INT,TSTP,TTOU --block-signal=USR1,PIPE,ALRM,RTMIN+3 "
	const show = "grep -E 'SigIgn|SigBlk' /proc/self/status"
	l.script(with + "$RUN " + show).gives(l.script(with + show).succeeds().stdout)
}

func TestFilesAndPipesAreInherited(t *testing.T) {
	l := newLab(t)
	l.script(`$RUN diff <(echo a) <(echo a)`).isSilent()
	l.script(`$RUN bash -c 'echo one >&3; echo two >&200' 3>file 200>&3; cat file`).isSilent().gives("one\ntwo\n")
	l.script(`echo a >in; $RUN ls /proc/self/fd 5<in 7</dev/null`).isSilent().gives("0\n1\n2\n3\n5\n7\n")
	// The reader sees the end as soon as the command closes its pipe.
	l.script(`
		mkfifo out go
		(cat out; echo closed; timeout 60 sh -c 'echo >go') &
		$RUN bash -c 'exec 3>&-; read -t 60 <>go' 3>out`).isSilent().gives("closed\n")
	l.script(`openshell run -q --name ` + l.name + ` --report /dev/fd/3 -- true 3>report; cat report`).prints(`"complete": true`)
}

func TestMakesJobserverIsInherited(t *testing.T) {
	l := newLab(t)
	// The two jobs end only if they run at once.
	l.file("inner.mk", "all: a b\na:\n\t@echo met >fifo\nb:\n\t@cat fifo\n")
	l.file("Makefile", "all:\n\t+@$(RUN) make -sf inner.mk\n")
	l.script("mkfifo fifo; timeout 60 make -s -j3").isSilent().gives("met\n")
}

func TestADescriptorThatLeadsOutIsClosedAndNamed(t *testing.T) {
	l := newLab(t)
	l.script(`$RUN ls /proc/self/fd 4</ 5</proc/self/oom_score_adj 6<>/dev/ptmx 7</proc/self/ns/mnt`).gives("0\n1\n2\n3\n").
		says("descriptor 4: a directory", "descriptor 5, 7: a file of the kernel's", "descriptor 6: another terminal")
	l.script(`$RUN sh -c 'readlink /proc/self/fd/0 | cut -c-4; cat' </proc/sys/kernel/ostype`).isSilent().gives("pipe\nLinux\n")
	l.script(`$RUN true </`).exits(125).says("a directory")
}

func socketPair(t *testing.T) (ours, theirs *os.File) {
	pair := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	ours, theirs = os.NewFile(uintptr(pair[0]), "ours"), os.NewFile(uintptr(pair[1]), "theirs")
	t.Cleanup(func() {
		ours.Close()
		theirs.Close()
	})
	return ours, theirs
}

func TestASocketToTheCallingProgramIsRelayed(t *testing.T) {
	l := newLab(t)
	ours, theirs := socketPair(t)
	sent := strings.Repeat("0123456789abcde\n", 100_000)
	echoed := make(chan []byte, 1)
	// A failure of either shows in what comes back.
	descriptor := int(ours.Fd())
	go func() {
		_, _ = ours.WriteString(sent)
		_ = unix.Shutdown(descriptor, unix.SHUT_WR)
	}()
	go func() {
		data, _ := io.ReadAll(ours)
		echoed <- data
	}()
	cmd := l.command(l.Context(), program, l.runArgs("-q", "--", "sh", "-c", "cat <&3 >&3; readlink /proc/self/fd/3")...)
	cmd.ExtraFiles = []*os.File{theirs}
	original := must(os.Readlink(fmt.Sprint("/proc/self/fd/", theirs.Fd())))
	l.finish(cmd).isSilent().prints("socket:").omits(original)
	theirs.Close()
	l.expect(string(<-echoed) == sent, "what came back differs")
}

func TestUnreadInputStaysInItsSocket(t *testing.T) {
	l := newLab(t)
	ours, theirs := socketPair(t)
	must(ours.WriteString("one\ntwo\nthree\n"))
	ours.Close()
	const readers = `$RUN true; $RUN sh -c 'read -r l; echo "0 $l"'; $RUN sh -c 'read -r l <&3; echo "3 $l"' 3<&0 </dev/null; cat`
	cmd := l.with("RUN=openshell run -q --name "+l.name).command(l.Context(), bash, "-c", readers)
	cmd.Stdin = theirs
	l.finish(cmd).isSilent().gives("0 one\n3 two\nthree\n")
}

func TestAFailedRunLeavesNoOldReport(t *testing.T) {
	l := newLab(t)
	succeed := func() { l.run("--report", "r.json", "--report", "r.md", "--", "true").succeeds() }
	leavesNone := func() {
		l.Helper()
		l.exec("/usr/bin/ls", "r.json", "r.md").gives("")
	}
	for _, mistake := range [][]string{
		{"--policy", "/missing"}, {"--ask=soon"}, {"--no-such-flag"}, {"--user", "nobody-here"}, {"--report", "missing/r"},
	} {
		succeed()
		l.run(append(mistake, "--report", "r.json", "--report=r.md", "--", "true")...).exits(125)
		leavesNone()
	}
	succeed()
	l.with("OPENSHELL_REPORT=r.json", "OPENSHELL_ASK=soon").run("true").exits(125)
	l.call("run", "--report", "r.md").exits(125)
	leavesNone()

	succeed()
	p := l.probe("--report", "r.json", "--report", "r.md")
	check(p.cmd.Process.Kill())
	leavesNone()

	p = l.probe("--report", "r.json")
	p.gets("open('r.json', 'w').close()", "ok")
	l.call("sandbox", "delete", l.name).succeeds()
	p.end().exits(125)
	leavesNone()

	l.file("build.sh", "kept")
	l.call("run", "--report", "build.sh").exits(125)
	l.exec("/usr/bin/cat", "build.sh").gives("kept")
}
