package bpf

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func (*rig) VerifyInner(InnerFile) string { return "" }

func (r *rig) FileRefused(refusal FileRefusal) {
	r.heard.Lock()
	defer r.heard.Unlock()
	r.files = append(r.files, refusal)
}

// sweptFiles returns the refusals since the last call, less the C library's search for nscd.
func (r *rig) sweptFiles() []FileRefusal {
	check(r.TB, r.Sweep())
	r.heard.Lock()
	defer r.heard.Unlock()
	files := r.files
	r.files = nil
	return slices.DeleteFunc(files, func(f FileRefusal) bool { return strings.Contains(f.Path, "/nscd/") })
}

// readOnlyFolder returns a read-only mount that holds "file" and "folder", which only root may use.
func readOnlyFolder(t *testing.T) string {
	folder := must(os.MkdirTemp("", "read-only"))
	check(t, unix.Mount("tmpfs", folder, "tmpfs", 0, "mode=755"))
	t.Cleanup(func() {
		check(t, unix.Unmount(folder, unix.MNT_DETACH))
		check(t, os.Remove(folder))
	})
	check(t, os.WriteFile(folder+"/file", nil, 0o700))
	check(t, os.Mkdir(folder+"/folder", 0o700))
	check(t, unix.Mount("", folder, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""))
	return folder
}

// A fileCase is a Python statement, the error that it gets, and what is reported of it. Its folder is written as "@".
type fileCase struct{ statement, errno, reported string }

// expectFiles runs each statement in a folder. There, "inner" is a descriptor of "folder", and "file" one of "file".
func (r *rig) expectFiles(run testRun, folder string, cases []fileCase) {
	r.Helper()
	pairs := []string{fmt.Sprintf(`import ctypes, os
os.chdir(%q); inner = os.open("folder", 0); file = os.open("file", 0)
libc = ctypes.CDLL(None, use_errno=True)
def call(*args):
    if libc.syscall(*[ctypes.c_long(a) if type(a) is int else a for a in args]) < 0: raise OSError(ctypes.get_errno(), "")
def mark(n): socket(AF_UNIX).connect_ex("/mark/%%d" %% n)`, folder), "ok"}
	for i, c := range cases {
		pairs = append(pairs, fmt.Sprintf("mark(%d); %s", i, strings.ReplaceAll(c.statement, "@", folder)), c.errno)
	}
	run.expect(pairs...)
	got, at := make([][]string, len(cases)), 0
	for _, f := range r.sweptFiles() {
		if _, err := fmt.Sscanf(f.Path, "/mark/%d", &at); err == nil {
			continue
		}
		use := string(f.Use)
		if f.InFolder {
			use += " name"
		}
		got[at] = append(got[at], use+" "+strings.ReplaceAll(f.Path, folder, "@"))
		if unix.ErrnoName(f.Errno) != cases[at].errno || f.Run != run.id || f.Count != 1 {
			r.Errorf("%s: got %+v", cases[at].statement, f)
		}
	}
	for i, c := range cases {
		if reported := strings.Join(got[i], ", "); reported != c.reported {
			r.Errorf("%s\n got %q\nwant %q", c.statement, reported, c.reported)
		}
	}
}

// distinct returns cases for statements that get EROFS, with a new name for each "NEW", so that none is a repeat.
func distinct(pairs ...string) (cases []fileCase) {
	for pair := range slices.Chunk(pairs, 2) {
		names := strings.NewReplacer("NEW", fmt.Sprint("new", len(cases)))
		cases = append(cases, fileCase{names.Replace(pair[0]), "EROFS", names.Replace(pair[1])})
	}
	return cases
}

func TestRefusedWritesAreReportedWithTheirPaths(t *testing.T) {
	r := newRig(t)
	check(t, r.NoFileRefusals)
	cases := distinct(
		`open("@/NEW", "w")`, "write @/NEW",
		`open("./folder//../NEW", "a")`, "write @/folder/../NEW",
		`os.open("NEW", os.O_CREAT, dir_fd=inner)`, "write @/folder/NEW",
		`os.open("@/NEW", os.O_CREAT, dir_fd=inner)`, "write @/NEW",
		`open(b"\xff\n", "w")`, "write @/\xff\n",
		`open("folder/../" * 300 + "NEW", "w")`, "write @/"+strings.Repeat("folder/../", 300)+"NEW",
		fmt.Sprintf(`call(%d, inner, b"NEW", (ctypes.c_uint64 * 3)(os.O_CREAT), 24)`, unix.SYS_OPENAT2), "write @/folder/NEW",
		`os.mkdir("NEW")`, "write name @/NEW",
		`os.mkdir("NEW", dir_fd=inner)`, "write name @/folder/NEW",
		`os.mkfifo("NEW")`, "write name @/NEW",
		`os.unlink("NEW")`, "write name @/NEW",
		`os.unlink("NEW", dir_fd=inner)`, "write name @/folder/NEW",
		`os.rmdir("NEW")`, "write name @/NEW",
		`os.symlink("target", "NEW")`, "write name @/NEW",
		`os.symlink("target", "NEW", dir_fd=inner)`, "write name @/folder/NEW",
		`os.link("file", "NEW")`, "write name @/NEW",
		`os.link("file", "NEW", dst_dir_fd=inner)`, "write name @/folder/NEW",
		`os.rename("file", "NEW")`, "write name @/file, write name @/NEW",
		`os.rename("NEW", "NEW", src_dir_fd=inner)`, "write name @/folder/NEW, write name @/NEW",
		`socket(AF_UNIX).bind("NEW")`, "write name @/NEW",
	)
	folder := readOnlyFolder(t)
	r.expectFiles(r.newRun(1), folder, cases)
}

func TestRefusedChangesOfAFileAreReported(t *testing.T) {
	r := newRig(t)
	statements := []string{
		`open("file", "r+")`, `os.open("file", os.O_TRUNC)`, `os.truncate("file", 0)`,
		`os.chmod("file", 0)`, `os.chmod(file, 0)`, `os.chown("file", 1, 1)`, `os.lchown("file", 1, 1)`, `os.chown(file, 1, 1)`,
		`os.utime("file")`, `os.utime(file)`, `os.setxattr("file", "user.a", b"")`, `os.setxattr(file, "user.a", b"")`,
		`os.removexattr("file", "user.a")`, `os.removexattr(file, "user.a")`,
	}
	folder := readOnlyFolder(t)
	pairs := []string{fmt.Sprintf(`import os; os.chdir(%q); file = os.open("file", 0)`, folder), "ok"}
	for _, statement := range statements {
		pairs = append(pairs, statement, "EROFS")
	}
	r.newRun(1).expect(pairs...)
	got, count := r.sweptFiles(), 0
	for _, f := range got {
		count += int(f.Count)
		if f.Path != folder+"/file" || f.InFolder || f.Subject.Program != must(filepath.EvalSymlinks(python)) {
			t.Errorf("got %+v", f)
		}
	}
	// By name and by descriptor, there is the first and then the count of its repeats.
	if count != len(statements) || len(got) != 4 {
		t.Errorf("%d calls came as %d in %d reports", len(statements), count, len(got))
	}
}

func TestOtherFailuresOfFilesAreNotReported(t *testing.T) {
	r := newRig(t)
	folder := readOnlyFolder(t)
	if exec.Command("touch", folder+"/outside").Run() == nil {
		t.Fatal("the folder is writable")
	}
	r.newRunAs(Run{Sandbox: 2, Attached: true}).expect(fmt.Sprintf("open('%s/attached', 'w')", folder), "EROFS")
	r.expectFiles(r.newRun(1), folder, []fileCase{
		{`open("file")`, "ok", ""},
		{`open("missing/new", "w")`, "ENOENT", ""},
		{fmt.Sprintf(`call(%d, -100, b"file", os.W_OK)`, unix.SYS_FACCESSAT), "EROFS", ""},
		{`socket(AF_UNIX).connect("\0nobody")`, "ECONNREFUSED", ""},
		{`create_connection(("192.0.2.1", 80))`, "EPERM", ""},
		{`os.setuid(65534); open("file")`, "EACCES", ""},
		{`os.mkdir("folder/new")`, "EACCES", ""},
	})
}

func TestForbiddenFilesAreReportedIfAskedFor(t *testing.T) {
	r := newRig(t)
	folder := readOnlyFolder(t)
	r.expectFiles(r.newRunAs(Run{Sandbox: 1, ReportsForbiddenFiles: true}), folder, []fileCase{
		{`os.setuid(65534); open("file")`, "EACCES", "read @/file"},
		{`os.listdir("folder")`, "EACCES", "read @/folder"},
		{`os.execv("folder/program", ["program"])`, "EACCES", "read @/folder/program"},
		{`open("folder/new", "w")`, "EACCES", "write @/folder/new"},
		{`os.mkdir("folder/new")`, "EACCES", "write name @/folder/new"},
		{`os.open("folder/path", os.O_PATH)`, "EACCES", ""},
		{`os.stat("folder/other")`, "EACCES", ""},
		{`open("new", "w")`, "EROFS", "write @/new"},
	})
}

func TestUnreachedSocketsAreReported(t *testing.T) {
	r := newRig(t)
	folder := readOnlyFolder(t)
	longest := strings.Repeat("x", 108)
	r.expectFiles(r.newRun(1), folder, []fileCase{
		{`socket(AF_UNIX).connect("@/missing")`, "ENOENT", "reach @/missing"},
		{`socket(AF_UNIX).connect("file")`, "ECONNREFUSED", "reach @/file"},
		{`socket(AF_UNIX, SOCK_DGRAM).sendto(b"", "to")`, "ENOENT", "reach @/to"},
		{`socket(AF_UNIX, SOCK_DGRAM).sendmsg([b""], [], 0, "message")`, "ENOENT", "reach @/message"},
		{fmt.Sprintf(`s = socket(AF_UNIX); call(%d, s.fileno(), b"\1\0cut here", 5)`, unix.SYS_CONNECT), "ENOENT", "reach @/cut"},
		{fmt.Sprintf(`call(%d, s.fileno(), b"\1\0%syy", 110)`, unix.SYS_CONNECT, longest), "ENOENT", "reach @/" + longest},
		{`os.setuid(65534); socket(AF_UNIX).connect("folder/socket")`, "EACCES", "reach @/folder/socket"},
	})
}

func TestA32BitCallIsNotTakenForAnother(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("only on x86 can a 64-bit program make one")
	}
	r := newRig(t)
	folder := readOnlyFolder(t)
	// The number of symlink there is that of mkdir here. The page is at a 32-bit address.
	r.expectFiles(r.newRun(1), folder, []fileCase{{`import mmap, struct
page = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | 0x40, 7); at = ctypes.addressof(ctypes.c_char.from_buffer(page))
name = struct.pack("I", at + 64); page[64:68] = b"new\0"
page.write(b"\x53\xb8\x53\0\0\0\xbb" + name + b"\xb9" + name + b"\xcd\x80\x5b\xc3")
raise OSError(-ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(at)(b"misread"), "")`, "EROFS", ""}})
}

func TestAFloodOfRefusedFilesIsCountedAndCrowdsOutNothing(t *testing.T) {
	r := newPausedRig(t)
	folder := readOnlyFolder(t)
	flood, quiet := r.newRun(1), r.newRun(2)
	flood.expect(fmt.Sprintf(`import ctypes; mkdir = ctypes.CDLL(None).mkdir
for i in range(20000): mkdir(b"%s/%%d" %% (i %% 10000), 0)`, folder), "ok", "create_connection(('192.0.2.1', 80))", "EPERM")
	quiet.expect(fmt.Sprintf("open('%s/quiet', 'w')", folder), "EROFS")
	r.Start(r)

	var named, lost, others uint64
	for _, f := range r.sweptFiles() {
		switch {
		case f.Run == quiet.id && f.Path == folder+"/quiet":
			others += f.Count
		case f.Lost:
			lost += f.Count
		default:
			named += f.Count
		}
	}
	if named < 1000 || lost == 0 || named+lost != 20000 || others != 1 {
		t.Errorf("the flood has %d named and %d lost, and the quiet run %d", named, lost, others)
	}
	r.onlyDenial()
	if again := r.sweptFiles(); len(again) > 0 {
		t.Errorf("passed on twice: %+v", again)
	}
	check(t, r.RemoveRun(flood.id))
	check(t, r.RemoveRun(quiet.id))
	check(t, each(r.maps.FileRepeats, func(id uint64, _ *uint64) { t.Errorf("the counter %d is left", id) }))
}

func TestTheHookOnFilesIsAttachedOnlyForRuns(t *testing.T) {
	r := newRig(t)
	write := fmt.Sprintf("open('%s/new', 'w')", readOnlyFolder(t))
	for range 2 {
		r.fileHook.detachIfIdle()
		if r.fileHook.link != nil {
			t.Fatal("it is attached with no run")
		}
		run := r.newRun(1)
		r.fileHook.detachIfIdle()
		run.expect(write, "EROFS")
		if got := r.sweptFiles(); len(got) != 1 {
			t.Fatalf("got %+v", got)
		}
		check(t, r.RemoveRun(run.id))
	}
}

func TestTheNextAgentReportsFilesOfARunThatItTakesOver(t *testing.T) {
	r := newRig(t)
	run, write := r.newRun(1), fmt.Sprintf("open('%s/new', 'w')", readOnlyFolder(t))
	run.expect(write, "EROFS")
	r.sweptFiles()
	check(t, r.Close())
	r.Hooks = must(Open(string(r.top), r.pins))
	check(t, r.AddRun(run.id, Run{Sandbox: 1}))
	check(t, r.Activate())
	r.Start(r)
	run.expect(write, "EROFS")
	if got := r.sweptFiles(); len(got) != 1 || got[0].Subject.Program == "" {
		t.Errorf("got %+v", got)
	}
}

// BenchmarkCallOutsideRuns measures what the hook on files adds to the system calls of the rest of the host.
func BenchmarkCallOutsideRuns(b *testing.B) {
	hooks := newPausedRig(b)
	calls := []struct {
		name string
		make func()
	}{
		{"success", func() { unix.Getppid() }},
		{"failure", func() { _ = unix.Close(-1) }},
	}
	for _, call := range calls {
		measure := func(b *testing.B) {
			for b.Loop() {
				call.make()
			}
		}
		hooks.fileHook.detachIfIdle()
		b.Run(call.name+"/detached", measure)
		check(b, hooks.fileHook.addRun())
		b.Run(call.name+"/attached", measure)
		hooks.fileHook.removeRun()
	}
}
