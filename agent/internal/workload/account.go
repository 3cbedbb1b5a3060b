package workload

import (
	"cmp"
	"os/user"
	"strconv"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

// chooseUser lets only root have the command run as someone else, and only if it could become them itself.
func (l *launch) chooseUser(process *sandboxv1.ProcessPolicy) error {
	caller := l.caller
	l.spec.User = syscall.Credential{Uid: caller.UID, Gid: caller.GID, Groups: caller.Groups}
	name, group, _ := strings.Cut(l.request.GetUser(), ":")
	if caller.UID != 0 {
		if account, _ := findAccount(name); group != "" || (name != "" && (account == nil || account.Uid != strconv.Itoa(int(caller.UID)))) {
			return status.Error(codes.PermissionDenied, "only root may choose the user; leave out --user, or use sudo")
		}
		if process.GetRunAsUser()+process.GetRunAsGroup() != "" {
			l.warnCaller("the policy's process section counts only for root; the command runs as " + caller.Name())
		}
		return nil
	}
	hint := ""
	if l.request.GetUser() == "" {
		name, group = cmp.Or(process.GetRunAsUser(), l.request.GetSudoUser()), process.GetRunAsGroup()
		hint = ", which the policy's process section names; create it, or choose another with --user"
	}
	if name != "" {
		account, ok := findAccount(name)
		if !ok {
			return status.Errorf(codes.InvalidArgument, "this host has no user %q%s", name, hint)
		}
		groups, _ := account.GroupIds() // an id with no account has none
		l.spec.User = syscall.Credential{Uid: toID(account.Uid), Gid: toID(account.Gid)}
		for _, id := range groups {
			l.spec.User.Groups = append(l.spec.User.Groups, toID(id))
		}
		l.response.Account = &agentv1.Account{Name: account.Username, Home: account.HomeDir}
	}
	if found, err := user.LookupGroup(group); err == nil {
		group = found.Gid
	}
	if group != "" && !isID(group) {
		return status.Errorf(codes.InvalidArgument, "this host has no group %q%s", group, hint)
	} else if group != "" {
		l.spec.User.Gid = toID(group)
	}
	if !caller.MayBecome(l.spec.User) {
		return status.Errorf(codes.PermissionDenied,
			"the command is to run as %d:%d, but this caller lacks CAP_SETUID or CAP_SETGID", l.spec.User.Uid, l.spec.User.Gid)
	}
	return nil
}

// findAccount takes a name or a number. A number needs no account.
func findAccount(name string) (*user.User, bool) {
	if !isID(name) {
		account, err := user.Lookup(name)
		return account, err == nil
	}
	if account, err := user.LookupId(name); err == nil {
		return account, true
	}
	return &user.User{Uid: name, Gid: name}, true
}

// The largest id means "leave it as it is" to the kernel, which would be root.
func isID(text string) bool {
	id, err := strconv.ParseUint(text, 10, 32)
	return err == nil && id != 1<<32-1
}

func toID(text string) uint32 {
	const nobody = 65534
	if !isID(text) {
		return nobody
	}
	id, _ := strconv.ParseUint(text, 10, 32)
	return uint32(id)
}
