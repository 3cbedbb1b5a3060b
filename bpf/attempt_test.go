package bpf

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const dial = "exec 3<>/dev/tcp/192.0.2.1/80"

var bash = must(filepath.EvalSymlinks("/bin/bash"))

func write(t testing.TB, path string, content []byte) string {
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, content, 0o755))
	return path
}

func copyBash(t *testing.T, to string) string {
	content, err := os.ReadFile(bash)
	check(t, err)
	return write(t, to, content)
}

func mount(t *testing.T, source, target, kind string, flags uintptr, options string) string {
	check(t, os.MkdirAll(target, 0o755))
	check(t, unix.Mount(source, target, kind, flags, options))
	t.Cleanup(func() { check(t, unix.Unmount(target, unix.MNT_DETACH)) })
	return target
}

// nest runs a command at the bottom of a chain of shells, each the parent of the next.
func nest(run testRun, command string, shells ...string) string {
	const step = `if [ $# = 0 ]; then eval "$LAST"; else next=$1; shift; "$next" -c "$STEP" - "$@"; fi; true`
	cmd := run.command(shells[0], append([]string{"-c", step, "-"}, shells[1:]...)...)
	cmd.Env = append(os.Environ(), "STEP="+step, "LAST="+command)
	out, _ := cmd.Output()
	return string(out)
}

func TestChainMatchesProcAcrossMounts(t *testing.T) {
	r := newRig(t)
	dir := t.TempDir()
	memory := mount(t, "tmpfs", dir+"/memory", "tmpfs", 0, "")
	copyBash(t, dir+"/source/bin/bound")
	copyBash(t, memory+"/lower/bin/layered")
	write(t, memory+"/upper/keep", nil)
	write(t, memory+"/work/keep", nil)
	shells := []string{
		bash,
		copyBash(t, memory+"/with space/näme"),
		mount(t, dir+"/source/bin", dir+"/bind", "", unix.MS_BIND, "") + "/bound",
		mount(t, "overlay", dir+"/overlay", "overlay", 0, fmt.Sprintf("lowerdir=%[1]s/lower,upperdir=%[1]s/upper,workdir=%[1]s/work", memory)) + "/bin/layered",
		copyBash(t, dir+strings.Repeat("/"+strings.Repeat("d", 255), 12)+"/deep"),
	}
	fromProc := fmt.Sprintf(`p=$$; while [ $p != %d ]; do readlink /proc/$p/exe; p=$(sed -n 's/^PPid:\s*//p' /proc/$p/status); done`, os.Getpid())
	want := strings.Split(strings.TrimSpace(nest(r.newRun(1), fromProc+"; "+dial, shells...)), "\n")
	d := r.onlyDenial()
	if got := append([]string{d.Program}, d.Ancestors...); !slices.Equal(got, want) || len(want) != len(shells) {
		t.Errorf("the kernel saw %q, /proc %q", got, want)
	}
}

func TestChainStopsAt32Ancestors(t *testing.T) {
	r := newRig(t)
	nest(r.newRun(1), dial, slices.Repeat([]string{bash}, 40)...)
	if d := r.onlyDenial(); len(d.Ancestors) != 32 {
		t.Errorf("%d ancestors", len(d.Ancestors))
	}
}

func TestProgramsThatExitAtOnceAreNamed(t *testing.T) {
	r := newPausedRig(t)
	r.newRun(1).output(bash, "-c", fmt.Sprintf("for i in {1..50}; do %s -c '%s' & done; wait", bash, dial))
	r.Start(r)
	if d := r.onlyDenial(); d.Program != bash || d.Count != 50 {
		t.Errorf("got %+v", d)
	}
}

func TestAPathIsTheOneAtTheMomentOfConnect(t *testing.T) {
	r := newRig(t)
	run, dir := r.newRun(1), t.TempDir()
	for name, c := range map[string][2]string{
		"deleted":  {`rm "$0"`, "deleted"},
		"upgraded": {`cp "$0" "$0.new"; mv "$0.new" "$0"`, "upgraded"},
		"moved":    {`mv "$0" "$0.away"`, "moved.away"},
	} {
		run.output(copyBash(t, filepath.Join(dir, name)), "-c", c[0]+"; "+dial)
		if d := r.onlyDenial(); d.Program != filepath.Join(dir, c[1]) {
			t.Errorf("%s: program is %q", name, d.Program)
		}
	}
}

func TestAProgramWithoutAPathIsUnknown(t *testing.T) {
	r := newRig(t)
	r.newRun(1).try(fmt.Sprintf(
		"import os; fd = os.memfd_create('usr/bin/curl'); os.write(fd, open(%q, 'rb').read()); os.execve(fd, ['sh', '-c', %q], {})", bash, dial))
	if d := r.onlyDenial(); d.Program != "" {
		t.Errorf("a memfd is named %q", d.Program)
	}
	detached := t.TempDir()
	check(t, unix.Mount("tmpfs", detached, "tmpfs", 0, ""))
	r.newRun(1).output(copyBash(t, detached+"/usr/bin/curl"), "-c", "umount -l "+detached+"; "+dial)
	if d := r.onlyDenial(); d.Program != "" {
		t.Errorf("a file on a detached mount is named %q", d.Program)
	}
}

func TestScriptsComeFromTheExec(t *testing.T) {
	r := newRig(t)
	check(t, r.NoScripts)
	run, dir := r.newRun(1), t.TempDir()
	direct := write(t, dir+"/bin/direct", []byte("#!/bin/bash\n"+dial))
	byEnv := write(t, dir+"/bin/by-env", []byte("#!/usr/bin/env bash\n"+dial))
	parent := write(t, dir+"/bin/parent", []byte("#!/bin/bash\n"+direct+"; true"))
	replaced := write(t, dir+"/bin/replaced", []byte("#!/usr/bin/env bash\nexec bash -c '"+dial+"'"))
	check(t, os.Mkdir(dir+"/src", 0o755))
	for command, want := range map[string][]string{
		direct:                                  {direct},
		byEnv:                                   {byEnv},
		parent:                                  {direct, parent},
		"cd " + dir + "/src; ../bin/./direct":   {direct},
		"cd " + dir + "; src/../bin/direct":     nil,
		"bash " + direct:                        nil,
		"exec -a " + direct + " bash " + direct: nil,
		replaced:                                nil,
	} {
		run.output(bash, "-c", command)
		if d := r.onlyDenial(); !slices.Equal(d.Scripts, want) || d.Program != bash {
			t.Errorf("%s: got %+v, want scripts %q", command, d, want)
		}
	}
	check(t, each(r.maps.Scripts, func(pid uint32, _ *hooksScript) { t.Errorf("process %d has ended, but its script is kept", pid) }))
}

// connectAsMany has a run connect as some programs, and returns how many of them the next sweep names.
func (r *rig) connectAsMany(run testRun, programs int) (named int) {
	content, err := os.ReadFile(python)
	check(r.TB, err)
	// A program that renames itself is a new one each time, at no cost of a process.
	dir := r.TempDir()
	run.output(write(r.TB, dir+"/0", content), "-c", fmt.Sprintf(`
import os, socket
for i in range(%d):
    socket.socket().connect_ex(('192.0.2.1', 80)); os.rename(f'%[2]s/{i}', f'%[2]s/{i+1}')`, programs, dir))
	seen := map[string]bool{}
	for _, d := range r.swept() {
		seen[d.Program] = true
	}
	delete(seen, "")
	return len(seen)
}

func TestARunWithManyProgramsGetsRoomBack(t *testing.T) {
	const programs = int(pathsPerRun) * 3 / 4
	r := newRig(t)
	run := r.newRun(1)
	for round := range 2 {
		if named := r.connectAsMany(run, programs); named != programs {
			t.Errorf("round %d: %d of %d programs named", round, named, programs)
		}
	}
}

func TestRunsThatAreEachWithinTheirShareDoNotFillThePaths(t *testing.T) {
	const runs, programs = 9, 1000
	r := newRig(t)
	for i := range runs {
		if named := r.connectAsMany(r.newRun(SandboxID(i+1)), programs); named != programs {
			t.Errorf("run %d: %d of %d programs named", i, named, programs)
		}
	}
	kept := 0
	check(t, each(r.maps.Paths, func(uint64, *hooksPathText) { kept++ }))
	if kept > programs {
		t.Errorf("the kernel still has %d paths", kept)
	}
}
