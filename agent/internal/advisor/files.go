package advisor

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/findings"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// The host runs programs from these folders, or takes its settings from them.
var systemFolders = []string{
	"/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/nix", "/opt", "/proc", "/run/systemd", "/sbin", "/snap", "/sys", "/usr",
	"/var/lib/dpkg", "/var/lib/flatpak", "/var/lib/rpm", "/var/spool/at", "/var/spool/cron",
}

// A user's shell, session or tools run what is at or below these, in whichever home folder or project.
var startupPaths = []string{
	".bash_aliases", ".bash_login", ".bash_logout", ".bash_profile", ".bashrc", ".cargo/bin", ".config/autostart", ".config/environment.d",
	".config/fish", ".config/git", ".config/nvim", ".config/systemd", ".cshrc", ".envrc", ".git", ".gitconfig", ".kshrc", ".local/bin",
	".local/share/systemd", ".profile", ".ssh", ".tmux.conf", ".vim", ".vimrc", ".xprofile", ".xsession", ".zlogin", ".zprofile", ".zshenv", ".zshrc",
}

// A controlSocket is a service whose clients can run programs outside the sandbox, or act as the user.
type controlSocket struct {
	service string
	// names are patterns, of which one matches a folder in the socket's path, or its name.
	names []string
}

var controlSockets = []controlSocket{
	{"a container or virtual machine manager", []string{
		"docker", "docker.sock", ".docker", "containerd", "podman", "podman.sock", "crio", "buildkit", "libvirt", "lxd", "incus", "k3s",
	}},
	{"D-Bus", []string{"dbus", "dbus-*", "bus", "system_bus_socket"}},
	{"a system manager", []string{"systemd", "snapd*.socket", "supervisor.sock"}},
	{"a terminal multiplexer", []string{"tmux-*", "screen", "screens", "zellij*"}},
	{"a desktop or an editor", []string{".X11-unix", "wayland-*", "sway-ipc.*", "vscode-*", "nvim*", "emacs*"}},
	{"a key agent", []string{"ssh-*", ".ssh", "S.gpg-agent*", "keyring", "gcr", "openssh_agent"}},
}

// proposeFile returns the proposal for a file or a socket.
func proposeFile(s *access.Aggregate) *openshellv1.PolicyChunk {
	proposal := &openshellv1.PolicyChunk{
		Kind: s.File.Kind(), Access: s.File.Access(), Path: s.File.Path, Origin: apiconst.FromDenial,
		Ancestors: s.Ancestors, CommonAncestors: s.Common, DenialStage: string(s.Stage),
		TotalHits: new(s.Count), FirstSeenMs: s.First.UnixMilli(), LastSeenMs: s.Last.UnixMilli(),
		Confidence: policy.Confidence(s.Count, 0, false), Rationale: fileRationale(s),
	}
	if access.IsStorable(s.Program) {
		proposal.Binary = s.Program
	}
	findings.Add(proposal, fileRisks(s)...)
	return proposal
}

func fileRationale(s *access.Aggregate) string {
	program := "An unknown program"
	if s.Program != "" {
		program = fmt.Sprintf("%.100s", text.Printable(path.Base(s.Program)))
	}
	switch s.File.Use {
	case access.Read:
		return program + " tried to read " + s.File.Path + ". Approving shows it to every program in the sandbox."
	case access.Reach:
		return program + " tried to reach the socket " + s.File.Path + ". Approving opens it to every program in the sandbox."
	}
	return program + " tried to write " + s.File.Path + ". Approving lets every program in the sandbox change it, and all below it, on the host."
}

func fileRisks(s *access.Aggregate) []policy.Finding {
	var found []policy.Finding
	if s.Outcome == access.Hidden && s.File.Use != access.Reach {
		found = append(found, warning("secret", "It is hidden as a secret. A program that reads it can send it to any allowed host."))
	}
	if s.File.Use == access.Write && isRunByHost(s.File.Path) {
		found = append(found, warning("host_runs", "The host runs programs or takes settings from there, so a write can act outside the sandbox."))
	}
	if s.File.Use == access.Reach {
		found = append(found, socketRisk(s.File.Path))
	}
	return append(found, programRisks(s.Program)...)
}

// isRunByHost reports whether a grant to write a path would reach something that the host runs.
func isRunByHost(file string) bool {
	isWithin := func(inner, outer string) bool { return strings.HasPrefix(inner+"/", outer+"/") }
	isHome := file == "/root" || file == "/home" || path.Dir(file) == "/home"
	return isHome ||
		slices.ContainsFunc(systemFolders, func(folder string) bool { return isWithin(file, folder) || isWithin(folder, file) }) ||
		slices.ContainsFunc(startupPaths, func(startup string) bool {
			first, _, _ := strings.Cut(startup, "/")
			return strings.Contains(file+"/", "/"+startup+"/") || path.Base(file) == first
		})
}

func socketRisk(socket string) policy.Finding {
	for _, known := range controlSockets {
		for name := range strings.SplitSeq(socket, "/") {
			matches := func(pattern string) bool {
				matched, _ := path.Match(pattern, name) // the patterns are valid
				return matched
			}
			if slices.ContainsFunc(known.names, matches) {
				return warning("control_socket", "This looks like the socket of "+known.service+", whose clients can act outside the sandbox.")
			}
		}
	}
	return notice("host_socket", "This is a service of the host, which may trust any local client.")
}
