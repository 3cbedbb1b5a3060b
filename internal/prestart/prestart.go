// Package prestart tells the agent, as early as this program can, that a run is about to be asked for.
// The agent then starts the run's supervisor while the rest of this program is still setting itself up.
// Nothing depends on that but speed. It is not part of the module's Go API.
package prestart

import (
	"os"
	"syscall"
)

// FIFOName is that of the FIFO in an instance's runtime folder which takes a byte for each coming run.
const FIFOName = "prestart"

// init runs before most others only for as long as this package imports nothing else.
// So it knows by itself where package instance puts the runtime folder.
func init() {
	if len(os.Args) < 3 || os.Args[1] != "run" {
		return
	}
	runtime := "/run/openshell"
	if home := os.Getenv("OPENSHELL_HOME"); home != "" {
		runtime = home + "/run"
	}
	fifo, err := syscall.Open(runtime+"/"+FIFOName, syscall.O_WRONLY|syscall.O_NONBLOCK|syscall.O_NOFOLLOW|syscall.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer syscall.Close(fifo)
	var stat syscall.Stat_t
	if syscall.Fstat(fifo, &stat) == nil && stat.Mode&syscall.S_IFMT == syscall.S_IFIFO {
		_, _ = syscall.Write(fifo, []byte{0})
	}
}
