// Package supervisor is the first process of a run: it starts the command, confined, and stays beside it.
// It is not part of the module's Go API.
//
// Three processes take part. The agent starts the supervisor, as root and as the
// first process of new PID and IPC namespaces. It makes the run's mounts from a copy
// of the caller's. The caller hands it the command and its descriptors. The supervisor
// then starts the exec stage in the run's cgroup, which takes on the caller's limits,
// enters those mounts, gives up every privilege and becomes the command.
package supervisor

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/confine"
	"github.com/openshell/openshell/internal/text"
)

// These names of package confine are what the agent needs to describe a run.
type (
	Spec       = confine.Spec
	Plan       = confine.Plan
	Filesystem = confine.Filesystem
	View       = confine.View
	Inherited  = confine.Inherited
)

// See package confine.
const (
	SpareFolder             = confine.SpareFolder
	LandlockFiles           = confine.LandlockFiles
	LandlockTruncate        = confine.LandlockTruncate
	LandlockAbstractSockets = confine.LandlockAbstractSockets
	LandlockSockets         = confine.LandlockSockets
)

// See package confine.
var (
	CheckKernel     = confine.CheckKernel
	LandlockVersion = confine.LandlockVersion
	OpenSocketFile  = confine.OpenSocketFile
)

// The values of os.Args[0] with which this program is started anew.
const (
	supervisorName = "openshell-supervisor"
	execStageName  = "openshell-exec"
)

// init runs the supervisor or the exec stage, if this process was started as one, and then exits.
// That spares each run, twice, the set-up of the packages that come after this one.
// So this package, and those that it imports, must import nothing that needs net/http or gRPC.
func init() {
	var err error
	switch os.Args[0] {
	case supervisorName:
		// During initialisation this goroutine is tied to its thread, which makes each of its waits slower.
		ended := make(chan error)
		go func() { ended <- supervise() }()
		err = <-ended
	case execStageName:
		err = execStage()
	default:
		return
	}
	if err != nil {
		exit(ExitFailed, err.Error())
	}
	unix.Exit(0)
}

func say(message string) { fmt.Fprintln(os.Stderr, "openshell: "+text.Printable(message)) }

func exit(status int, message string) {
	say(message)
	unix.Exit(status)
}
