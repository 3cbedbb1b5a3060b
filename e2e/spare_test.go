package e2e

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/supervisor"
)

// A spare is the supervisor and the exec stage that an agent keeps ready for the next run.
type spare struct {
	id                    string
	supervisor, execStage int
}

// awaitSpare returns once its exec stage has started up, and waits for a command.
func (l *lab) awaitSpare() (found spare) {
	l.Helper()
	l.eventually("a spare supervisor", func() bool {
		for _, id := range l.cgroup().Child("runs").Children() {
			supervisors, stages := l.cgroup().Child("supervisors").Child(id).Processes(), l.cgroup().Child("runs").Child(id).Processes()
			if slices.Contains(l.runIDs(), id) || len(supervisors) != 1 || len(stages) != 1 {
				continue
			}
			found = spare{id, supervisors[0], stages[0]}
			call, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", found.execStage))
			return strings.HasPrefix(string(call), fmt.Sprint(unix.SYS_RECVMSG, " "))
		}
		return false
	})
	return found
}

func (l *lab) awaitEmpty(parent, id string) {
	l.Helper()
	l.eventually("the spare's process to end", func() bool { return len(l.cgroup().Child(parent).Child(id).Processes()) == 0 })
}

func TestEachRunGetsASupervisorThatWasStartedAhead(t *testing.T) {
	l := newBareLab(t).up()
	first := l.awaitSpare()
	l.expect(len(l.ps()) == 0, "the spare is listed as a run")
	l.run("cat", "/proc/self/cgroup").prints(first.id)

	second := l.awaitSpare()
	p := l.probe()
	third := l.awaitSpare() // while a run lasts
	l.expect(slices.Contains(l.runIDs(), second.id), "the second run is not the spare %s", second.id)
	l.run("cat", "/proc/self/cgroup").prints(third.id)
	p.end().succeeds()

	l.awaitNoRuns()
	l.awaitSpare()
	l.call("down").succeeds().omits("running command")
	l.leavesNothing()
}

func TestARunStartsAlthoughTheSpareWasKilled(t *testing.T) {
	l := newBareLab(t).up()
	dead := l.awaitSpare()
	check(syscall.Kill(dead.supervisor, syscall.SIGKILL))
	l.awaitEmpty("supervisors", dead.id)
	l.run("echo", "ran").gives("ran\n")

	dead = l.awaitSpare()
	check(syscall.Kill(dead.execStage, syscall.SIGKILL))
	l.awaitEmpty("runs", dead.id)
	l.run("echo", "ran").gives("ran\n")
	l.awaitNoRuns()
}

func TestTheSpareEndsWithADaemonThatIsKilled(t *testing.T) {
	l := newBareLab(t).up()
	orphan := l.awaitSpare()
	l.signalDaemon(syscall.SIGKILL)
	l.awaitEmpty("supervisors", orphan.id)
	l.awaitEmpty("runs", orphan.id)
	l.up()
	l.expect(!l.cgroup().Child("runs").Child(orphan.id).IsCgroup(), "the last daemon's spare is left")
	l.exec("/usr/bin/cat", l.home+"/data/openshell.log").prints("level=INFO").omits("not taken over")
}

func TestARunWithoutATerminalDoesNotKeepTheSpareOne(t *testing.T) {
	l := newBareLab(t).up()
	l.shell(`ls /dev/pts; cut -d' ' -f7 /proc/self/stat`).gives("ptmx\n0\n")
	l.shell(`: </dev/tty`).fails().says("No such device")
}

func TestNoUserCanWaitAtTheSparesSocket(t *testing.T) {
	l := newBareLab(t).up()
	socket := supervisor.SocketIn(l.home + "/run/runs/" + l.awaitSpare().id)
	l.as(bob).exec(python, "-c", "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])", socket).fails().says("PermissionError")
	l.as(bob).run("echo", "ran").gives("ran\n")
}

func TestACommandIsNotAsOldAsTheSpare(t *testing.T) {
	const ticksPerSecond = 100
	l := newBareLab(t).up()
	startOf := func(stat string) int { return must(strconv.Atoi(strings.Fields(stat)[21])) }
	born := startOf(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", l.awaitSpare().execStage)))))
	var now int
	l.eventually("the spare to age", func() bool {
		now = startOf(l.exec("/usr/bin/cat", "/proc/self/stat").stdout)
		return now > born+3*ticksPerSecond
	})
	started := startOf(l.run("cat", "/proc/self/stat").succeeds().stdout)
	l.expect(started >= now, "the command started at tick %d, but it was asked for after %d", started, now)
}
