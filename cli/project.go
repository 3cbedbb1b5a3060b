package cli

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/openshell/openshell/internal/project"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// callerProject returns the project that the caller is in, and who the caller is.
func callerProject() (*controlv1.Place, error) {
	directory, err := os.Getwd()
	if err == nil {
		directory, err = filepath.EvalSymlinks(directory)
	}
	if err != nil {
		return nil, fmt.Errorf("find the working directory: %w", err)
	}
	owner, err := callerUID()
	root := projectRoot(directory)
	return &controlv1.Place{
		Directory: asUTF8(root), Repository: asUTF8(project.MainFolder(root)), OwnerUid: owner, Machine: machineName(),
	}, err
}

// machineName tells this host apart from the others on a gateway. Copies of one image may share either half of it.
func machineName() string {
	id, _ := os.ReadFile("/etc/machine-id") // it must stay on the host, so only a hash is sent
	host, _ := os.Hostname()
	return fmt.Sprintf("%.12x", sha256.Sum256(fmt.Appendf(id, " openshell %s", host)))
}

// asUTF8 fits a path into a protobuf string, and keeps different paths apart.
func asUTF8(path string) string {
	if strings.ToValidUTF8(path, "") == path {
		return path
	}
	return strings.Trim(strconv.Quote(path), `"`)
}

// projectRoot returns the nearest folder that holds .git, or else directory.
func projectRoot(directory string) string {
	for folder := directory; ; folder = filepath.Dir(folder) {
		// In a worktree or a submodule, .git is a file.
		if _, err := os.Lstat(filepath.Join(folder, ".git")); err == nil {
			return folder
		}
		if folder == filepath.Dir(folder) {
			return directory
		}
	}
}

// callerUID returns the user who called sudo, or else this process's user.
func callerUID() (uint32, error) {
	sudo := os.Getenv("SUDO_UID")
	if os.Getuid() != 0 || sudo == "" {
		return uint32(os.Getuid()), nil
	}
	uid, err := strconv.ParseUint(sudo, 10, 32)
	if err != nil {
		return 0, fmt.Errorf("SUDO_UID is %q, which is not a user id", sudo)
	}
	return uint32(uid), nil
}
