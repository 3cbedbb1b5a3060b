package confine

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/landlock-lsm/go-landlock/landlock"
	ll "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/osthread"
)

// The versions of Landlock that bring what a sandbox uses.
const (
	LandlockFiles           = 2 // Linux 5.19
	LandlockTruncate        = 3 // Linux 6.2
	LandlockAbstractSockets = 6 // Linux 6.12
	LandlockSockets         = 9 // Linux 7.1
)

// LandlockVersion returns the version that a run can use, or zero if Landlock is off.
func LandlockVersion() int {
	version, err := ll.LandlockGetABIVersion()
	if err != nil {
		return 0
	}
	// Until its second erratum is fixed, scoping keeps the threads of one process from signalling
	// each other. go-landlock treats such a kernel as having the version before scopes.
	const signalScopeErratum = 1 << 1
	errata, err := ll.LandlockGetErrata()
	if err != nil || errata&signalScopeErratum == 0 {
		return min(version, LandlockAbstractSockets-1)
	}
	return version
}

// UnderLandlock reports whether this process is in a Landlock domain. The kernel does not say,
// but it limits how many domains may be stacked, so a spare thread counts how many more fit.
// Under seccomp it reports false, because a filter may kill a process for asking.
func UnderLandlock() bool {
	if mode, err := unix.PrctlRetInt(unix.PR_GET_SECCOMP, 0, 0, 0, 0); err != nil || mode != 0 {
		return false
	}
	ruleset, err := ll.LandlockCreateRuleset(&ll.RulesetAttr{HandledAccessFS: ll.AccessFSMakeBlock}, 0)
	if err != nil {
		return false
	}
	defer unix.Close(ruleset)
	err = osthread.Run(func() error {
		const maxDomains = 16
		err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
		for i := 0; i < maxDomains && err == nil; i++ {
			err = ll.LandlockRestrictSelf(ruleset, 0)
		}
		return err
	})
	return errors.Is(err, unix.E2BIG)
}

const (
	readAccess = ll.AccessFSExecute | ll.AccessFSReadFile | ll.AccessFSReadDir
	// What applies to a file, as opposed to a folder.
	fileAccess = ll.AccessFSExecute | ll.AccessFSReadFile | ll.AccessFSWriteFile | ll.AccessFSTruncate

	scopes = ll.ScopeAbstractUnixSocket | ll.ScopeSignal
)

// restrictFiles applies as much of Landlock as the kernel has. The agent has already said,
// or refused, what is missing.
func restrictFiles(spec Spec, warn func(string)) error {
	version := LandlockVersion()
	if version < LandlockFiles {
		return nil
	}
	if spec.Nested {
		return restrictScopes(version)
	}
	// Any ruleset forbids moving files between folders, unless it grants that.
	handled := landlock.AccessFSSet(ll.AccessFSRefer)
	rules := []landlock.Rule{landlock.PathAccess(handled, "/")}
	if spec.Filesystem != nil {
		handled = ll.AccessFSTruncate - 1 // every right that is older
		if version >= LandlockTruncate {
			handled |= ll.AccessFSTruncate
		}
		entries, err := openEntries(spec, warn)
		if err != nil {
			return err
		}
		rules = filesystemRules(entries, spec.TrustFolder, handled)
		defer runtime.KeepAlive(entries) // exec closes them
	}
	var scope landlock.ScopedSet
	if version >= LandlockAbstractSockets {
		scope = scopes
	}
	if version >= LandlockSockets {
		handled |= ll.AccessFSResolveUnix
		if folder, err := os.Open(spec.OwnFolder + "/" + SocketsFolder); err == nil { // else the user has no way into it
			defer folder.Close()
			rules = append(rules, landlock.PathAccess(ll.AccessFSResolveUnix, fmt.Sprint("/proc/self/fd/", folder.Fd())))
		}
		for _, path := range spec.Sockets {
			if fd, err := OpenSocketFile(path); err == nil { // the agent has warned of the others
				defer unix.Close(fd)
				rules = append(rules, landlock.PathAccess(ll.AccessFSResolveUnix, fmt.Sprint("/proc/self/fd/", fd)))
			}
		}
	} else if spec.Filesystem == nil && scope == 0 {
		return nil
	}
	return restrictSelf(landlock.Config{HandledAccessFS: handled, Scoped: scope}, rules...)
}

// restrictScopes leaves the files alone, because Landlock forbids every mount once it handles any access to them.
func restrictScopes(version int) error {
	if version < LandlockAbstractSockets {
		return nil
	}
	return restrictSelf(landlock.Config{Scoped: scopes})
}

func restrictSelf(config landlock.Config, rules ...landlock.Rule) error {
	ruleset, _, err := config.NewRulesetFD(rules...)
	if err == nil {
		defer unix.Close(ruleset)
		err = ll.LandlockRestrictSelf(ruleset, 0)
	}
	if err != nil {
		return fmt.Errorf("apply Landlock: %w", err)
	}
	return nil
}

// OpenSocketFile returns an O_PATH descriptor of a Unix socket. It follows no link,
// which an earlier run could have put in the place of a socket that is let through.
func OpenSocketFile(path string) (int, error) {
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, how)
	if errors.Is(err, unix.ELOOP) {
		return -1, errors.New("it has become a symbolic link")
	} else if err != nil {
		return -1, err
	}
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFSOCK {
		unix.Close(fd)
		return -1, errors.New("it is not a socket")
	}
	return fd, nil
}

// An openEntry is a path of a filesystem_policy that has been opened, so that it cannot become a link any more.
type openEntry struct {
	file       *os.File
	isWritable bool
}

// openEntries makes the writable folders that are missing. It leaves out what it cannot open, unless the spec is strict.
func openEntries(spec Spec, warn func(string)) (entries []openEntry, _ error) {
	listed := spec.Filesystem.resolve(spec.User.Uid)
	for _, entry := range listed {
		file, err := entry.open()
		switch {
		case err != nil && spec.Strict:
			return nil, fmt.Errorf("%s in filesystem_policy: %w, and landlock.compatibility is hard_requirement", entry.written, err)
		case err != nil && listed.needsMount(entry):
			warn(fmt.Sprintf("%s in filesystem_policy: %v; so it is as writable as the folder that it is in", entry.written, err))
		case err != nil:
			warn(fmt.Sprintf("%s in filesystem_policy: %v; it is left out", entry.written, err))
		case listed.needsMount(entry) && !isOnReadOnlyMount(file):
			return nil, fmt.Errorf("%s in filesystem_policy cannot be made read-only inside a writable folder", entry.written)
		default:
			entries = append(entries, openEntry{file, entry.isWritable})
		}
	}
	return entries, nil
}

func filesystemRules(entries []openEntry, trustFolder string, all landlock.AccessFSSet) []landlock.Rule {
	// These terminals are the run's own.
	terminals := landlock.PathAccess(ll.AccessFSReadFile|ll.AccessFSWriteFile, "/dev/tty", "/dev/ptmx", "/dev/pts")
	rules := []landlock.Rule{terminals.IgnoreIfMissing(), landlock.PathAccess(ll.AccessFSReadFile, trustFolder)}
	for _, entry := range entries {
		access := landlock.AccessFSSet(readAccess)
		if entry.isWritable {
			access = all
		}
		if info, err := entry.file.Stat(); err != nil || !info.IsDir() {
			access &= fileAccess
		}
		rules = append(rules, landlock.PathAccess(access, fmt.Sprint("/proc/self/fd/", entry.file.Fd())))
	}
	return rules
}
