package cli

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// A policyFile is one that has been read, as the agent is told of it.
type policyFile struct {
	*agentv1.PolicyFile
	// name is as the user gave it.
	name string
	data []byte
}

// readPolicy reads a file once, so that what is checked is what is used. It notes the file for requireTrusted.
func (a *app) readPolicy(name string) (policyFile, error) {
	file := policyFile{PolicyFile: &agentv1.PolicyFile{Path: []byte(pathForAgent(name))}, name: name}
	// Reading a FIFO that a run has left would never end. What else is wrong shows after the reading.
	if info, err := os.Stat(name); err == nil && info.Mode()&fs.ModeNamedPipe != 0 {
		if verdict, _ := a.checkPolicyFile(context.Background(), file); len(verdict.GetChanged()) > 0 {
			return file, fmt.Errorf("%s is a FIFO that a run has made", name)
		}
	}
	data, err := readPolicyFile(name)
	if err != nil {
		return file, err
	}
	digest := sha256.Sum256(data)
	file.data, file.Sha256 = data, digest[:]
	a.policyFiles = append(a.policyFiles, file)
	return file, nil
}

// pathForAgent returns an absolute path with its links. For a descriptor of this process, it is that of the open file.
func pathForAgent(name string) string {
	if isDescriptor, _ := regexp.MatchString(`^(/dev/stdin|(/dev|/proc/self)/fd/\d+)$`, name); isDescriptor {
		if real, err := filepath.EvalSymlinks(name); err == nil {
			return real
		}
	}
	if directory, err := os.Getwd(); err == nil && !filepath.IsAbs(name) {
		return realPath(directory) + "/" + name
	}
	return name
}

// requireTrusted fails if a run has changed any of the policy files that this command has read.
func (a *app) requireTrusted(ctx context.Context) error {
	for _, file := range a.policyFiles {
		verdict, err := a.checkPolicyFile(ctx, file)
		if err != nil {
			return fmt.Errorf("find out whether a run has changed %s: %w", file.name, err)
		}
		if changed := verdict.GetChanged(); len(changed) > 0 {
			what := file.name
			if !slices.ContainsFunc(changed, func(path []byte) bool { return string(path) == filepath.Clean(string(file.GetPath())) }) {
				what = fmt.Sprintf("what %s leads to, at %s", file.name, changed[0])
			}
			return fmt.Errorf("a run has changed %s, so it is not used; see the difference and accept it with: %s",
				what, a.commandLine("policy", "trust", file.name))
		}
	}
	return nil
}

// checkPolicyFile returns no verdict where there is no agent whose runs could have changed the file.
func (a *app) checkPolicyFile(ctx context.Context, file policyFile) (*agentv1.CheckPolicyFileResponse, error) {
	daemon, err := a.agent()
	if err != nil {
		return nil, err
	}
	request := &agentv1.CheckPolicyFileRequest{File: file.PolicyFile}
	verdict, err := daemon.CheckPolicyFile(ctx, request)
	switch code := status.Code(err); {
	case code == codes.Unimplemented: // an older agent keeps no record
		return nil, nil
	case isAbsent(err):
		a.agentClient.Close() // one that is started later must not wait out this client's back-off
		a.agentClient = nil
		return a.checkWithoutAgent(request)
	case a.choice.isRemote() && (code == codes.PermissionDenied || isDialError(err)): // this user starts no runs here
		return nil, nil
	}
	return verdict, err
}

func (a *app) checkWithoutAgent(request *agentv1.CheckPolicyFileRequest) (*agentv1.CheckPolicyFileResponse, error) {
	inst, err := a.instance()
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(inst.Trust()); err == nil {
		return agent.CheckPolicyFile(inst, request)
	}
	// Only root can read the agent's records.
	if inst.WasLocked("agent") && os.Geteuid() != 0 && !a.choice.isRemote() {
		return nil, errors.New("the agent knows that, and is not running; start it, or use sudo")
	}
	return nil, nil
}
