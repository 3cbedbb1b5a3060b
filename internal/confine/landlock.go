package confine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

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
)

// restrictFiles applies as much of Landlock as the kernel has. The agent has already said,
// or refused, what is missing.
func restrictFiles(spec Spec, warn func(string)) error {
	version := LandlockVersion()
	if version < LandlockFiles {
		return nil
	}
	// Any ruleset forbids moving files between folders, unless it grants that.
	handled := landlock.AccessFSSet(ll.AccessFSRefer)
	rules := []landlock.Rule{landlock.PathAccess(handled, "/")}
	if spec.Filesystem != nil {
		handled = ll.AccessFSTruncate - 1 // every right that is older
		if version >= LandlockTruncate {
			handled |= ll.AccessFSTruncate
		}
		var err error
		if rules, err = filesystemRules(spec, handled, warn); err != nil {
			return err
		}
	}
	var scope landlock.ScopedSet
	if version >= LandlockAbstractSockets {
		scope = ll.ScopeAbstractUnixSocket | ll.ScopeSignal
	}
	if version >= LandlockSockets {
		handled |= ll.AccessFSResolveUnix
		for _, path := range spec.Sockets {
			if fd, err := OpenSocketFile(path); err == nil { // the agent has warned of the others
				defer unix.Close(fd)
				rules = append(rules, landlock.PathAccess(ll.AccessFSResolveUnix, fmt.Sprint("/proc/self/fd/", fd)))
			}
		}
	} else if spec.Filesystem == nil && scope == 0 {
		return nil
	}
	ruleset, _, err := landlock.Config{HandledAccessFS: handled, Scoped: scope}.NewRulesetFD(rules...)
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

func filesystemRules(spec Spec, all landlock.AccessFSSet, warn func(string)) ([]landlock.Rule, error) {
	// These terminals are the run's own.
	terminals := landlock.PathAccess(ll.AccessFSReadFile|ll.AccessFSWriteFile, "/dev/tty", "/dev/ptmx", "/dev/pts")
	rules := []landlock.Rule{terminals.IgnoreIfMissing(), landlock.PathAccess(ll.AccessFSReadFile, spec.TrustFolder)}
	for _, list := range []struct {
		paths  []string
		access landlock.AccessFSSet
	}{{spec.Filesystem.ReadOnly, readAccess}, {spec.Filesystem.ReadWrite, all}} {
		for _, path := range list.paths {
			info, err := os.Stat(path)
			if failure, ok := errors.AsType[*fs.PathError](err); ok {
				problem := fmt.Sprintf("%s in filesystem_policy: %v", path, failure.Err)
				if spec.Strict {
					return nil, errors.New(problem + ", and landlock.compatibility is hard_requirement")
				}
				warn(problem + "; it is left out")
			} else if info.IsDir() {
				rules = append(rules, landlock.PathAccess(list.access, path))
			} else {
				rules = append(rules, landlock.PathAccess(list.access&fileAccess, path))
			}
		}
	}
	return rules, nil
}
